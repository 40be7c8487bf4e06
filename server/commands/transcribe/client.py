"""An HTTP client for a Keel server, which retries while the server is full or unavailable."""

import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception_type,
    retry_if_result,
    wait_fixed,
)

CONNECT_TIMEOUT_SECONDS = 10
UNAVAILABLE_TIMEOUT_SECONDS = 120  # for a server that is loading, restarting or unreachable
RETRY_INTERVAL_SECONDS = 1  # the value of Keel's Retry-After header
RETRYABLE_STATUSES = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
)
CONNECTION_ERRORS = (aiohttp.ClientError, TimeoutError)
# Every file is sent with the same values of these, so an error in one would fail all files.
SHARED_FIELD_NAMES = ("model", "language", "prompt", "keywords")

FormFields = list[tuple[str, str]]


class FatalClientError(Exception):
    """An error that would fail every file, and therefore ends the run."""


class ServerUnreachableError(FatalClientError):
    """The first request to the server got no response."""


class FileRejectedError(Exception):
    """The server could not transcribe one file. The run continues."""


@dataclass(frozen=True, kw_only=True)
class Response:
    status: int
    body: bytes

    def get_json_value(self, *keys: str | int) -> Any:
        """Return the value at the path `keys`, or None if it is absent or the body is not JSON."""
        try:
            value = json.loads(self.body)
            for key in keys:
                value = value[key]
        except (ValueError, LookupError, TypeError):
            return None
        return value

    @property
    def error_code(self) -> Any:
        return self.get_json_value("error", "code")

    @property
    def error_message(self) -> str:
        message = self.get_json_value("error", "message")
        return str(message or f"The server returned status {self.status}.")


@dataclass(frozen=True, kw_only=True)
class KeelClient:
    session: aiohttp.ClientSession
    url: str
    api_key: str | None
    on_retry: Callable[[str], None]  # receives a message for the user before each retry

    async def list_models(self, timeout_seconds: float) -> list[str]:
        """Return the served model names, or raise FatalClientError if the server is not Keel.

        The API key is sent only after the server has responded with one of Keel's error codes.
        """
        timeout = aiohttp.ClientTimeout(timeout_seconds)
        request_models = partial(self._send_request, "GET", "models", timeout=timeout)
        try:
            response = await request_models(api_key=None)
            if self.api_key and response.error_code == "invalid_api_key":
                response = await request_models(api_key=self.api_key)
        except (*CONNECTION_ERRORS, ValueError) as error:
            reason = str(error) or "no response"
            raise ServerUnreachableError(f"cannot reach {self.url}: {reason}") from None
        if response.error_code == "engine_unavailable":
            response = await self._request_with_retry(partial(request_models, api_key=self.api_key))
        if response.error_code in ("invalid_api_key", "engine_unavailable"):
            raise FatalClientError(f"{self.url}: {response.error_message}")
        if response.get_json_value("data", 0, "owned_by") != "keel":
            raise FatalClientError(f"{self.url} is not a Keel server")
        return [model["id"] for model in response.get_json_value("data")]

    async def transcribe_file(self, path: Path, fields: FormFields) -> bytes:
        """Return the response body, or raise FileRejectedError or FatalClientError."""
        response = await self._request_with_retry(partial(self._upload_file, path, fields))
        if response.status == HTTPStatus.OK:
            return response.body
        invalid_field = response.get_json_value("error", "param")
        if response.status == HTTPStatus.UNAUTHORIZED or invalid_field in SHARED_FIELD_NAMES:
            raise FatalClientError(response.error_message)
        raise FileRejectedError(response.error_message)

    async def _upload_file(self, path: Path, fields: FormFields) -> Response:
        # Command-line arguments, including the file name, may be invalid UTF-8.
        form = aiohttp.FormData(
            [(name, value.encode(errors="replace").decode()) for name, value in fields]
        )
        with path.open("rb") as file:
            payload = aiohttp.BufferedReaderPayload(file, filename="audio")
            form.add_field("file", payload, filename="audio")
            # With `expect100`, a full server rejects the request before the body is sent.
            return await self._send_request(
                "POST", "audio/transcriptions", api_key=self.api_key, data=form, expect100=True
            )

    async def _request_with_retry(
        self, send_request: Callable[[], Awaitable[Response]]
    ) -> Response:
        """Retry while the server is full or unavailable, and return the last response."""
        deadline = _RetryDeadline()

        def handle_failure(state: RetryCallState) -> None:
            assert state.outcome
            response = None if state.outcome.failed else state.outcome.result()
            reason = response.error_message if response else "The server is not responding."
            self.on_retry(f"Waiting: {reason}")
            deadline.record_failure(response)

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(CONNECTION_ERRORS)
            | retry_if_result(lambda response: response.status in RETRYABLE_STATUSES),
            wait=wait_fixed(RETRY_INTERVAL_SECONDS),
            before=deadline.start_attempt,
            stop=deadline.is_last_attempt,
            before_sleep=handle_failure,
            retry_error_callback=_get_last_response,
        )
        try:
            return await retrying(send_request)
        except CONNECTION_ERRORS as error:
            raise FatalClientError(f"lost the connection to {self.url}: {error}") from None

    async def _send_request(
        self, method: str, path: str, *, api_key: str | None, **options: Any
    ) -> Response:
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        async with self.session.request(
            method, f"{self.url}/v1/{path}", headers=headers, allow_redirects=False, **options
        ) as response:
            return Response(status=response.status, body=await response.read())


def open_session() -> aiohttp.ClientSession:
    """Return a session with no total timeout, since a long file may take hours."""
    # Connections are not reused: after a rejected upload, the server still expects the body.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_SECONDS),
    )


class _RetryDeadline:
    """A stop condition that limits how long the server may be continuously unavailable.

    tenacity's stop_after_delay counts from the first attempt, which may be a long upload, and it
    would also limit the wait for a full server (status 429).
    """

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._has_expired = False

    def start_attempt(self, _: RetryCallState) -> None:
        self._has_expired = self._deadline is not None and time.monotonic() > self._deadline

    def is_last_attempt(self, _: RetryCallState) -> bool:
        return self._has_expired

    def record_failure(self, response: Response | None) -> None:
        """Clear the deadline if the server is full. Otherwise set it, unless it is already set."""
        if response and response.status == HTTPStatus.TOO_MANY_REQUESTS:
            self._deadline = None
        elif self._deadline is None:
            self._deadline = time.monotonic() + UNAVAILABLE_TIMEOUT_SECONDS


def _get_last_response(state: RetryCallState) -> Response:
    """Return the response of the last attempt, or raise its exception."""
    assert state.outcome
    return state.outcome.result()
