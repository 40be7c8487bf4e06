"""Authentication, the host and origin checks, and the upload size limit."""

import ipaddress
import secrets
from collections.abc import Container
from fnmatch import fnmatchcase
from urllib.parse import unquote_to_bytes, urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.frontend.health import HEALTH_PATH
from server.protocols.openai.errors import ApiError, build_error_response
from server.settings import Settings

# A browser cannot set headers on a websocket, so it sends the key as a subprotocol.
KEY_SUBPROTOCOL_PREFIX = "openai-insecure-api-key."
LOCALHOST_PATTERNS = ("localhost", "*.localhost")


class AccessMiddleware:
    """Rejects a request from its headers before the body is read, and then bounds the body.

    `static_paths` can be read without a key, because the web page must load to ask for the key.
    """

    def __init__(self, app: ASGIApp, settings: Settings, static_paths: Container[str]) -> None:
        self._app = app
        self._static_paths = static_paths
        self._api_key = settings.api_key.get_secret_value().encode() if settings.api_key else None
        host_patterns = (*LOCALHOST_PATTERNS, settings.host, *settings.allowed_hosts)
        self._host_patterns = [_normalize_hostname(pattern) for pattern in host_patterns]
        self._max_upload_bytes = settings.max_upload

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._is_public(scope):
            await self._app(scope, receive, send)
        elif error := self._validate_headers(scope):
            await build_error_response(error)(scope, receive, send)
        elif scope["type"] == "http":
            await self._app(scope, self._limit_body(receive), send)
        else:
            await self._app(scope, receive, send)

    def _is_public(self, scope: Scope) -> bool:
        is_static = scope.get("method") in ("GET", "HEAD") and scope["path"] in self._static_paths
        # Without a key, the page gets the host check too, whose error says what to configure.
        return scope["path"] == HEALTH_PATH or (is_static and self._api_key is not None)

    def _validate_headers(self, scope: Scope) -> ApiError | None:
        """Return the error with which to reject the request, or None to accept it."""
        headers = Headers(scope=scope)
        if self._api_key:
            candidates = _extract_key_candidates(scope, headers)
            if not any(secrets.compare_digest(key, self._api_key) for key in candidates):
                return ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        elif "host" in headers and not self._is_allowed_host(headers["host"]):
            message = (
                f"This server has no API key, so it does not answer to the host `{headers['host']}`"
                ". Add that name to `allowed_hosts` (KEEL_ALLOWED_HOSTS), or set `api_key`."
            )
            return ApiError(403, message, code="host_not_allowed")
        elif "origin" in headers and not _is_same_origin(headers):
            message = "A page from another origin can use this server only with an API key."
            return ApiError(403, message)
        if int(headers.get("content-length", 0)) > self._max_upload_bytes:
            return self._make_too_large_error()
        return None

    def _is_allowed_host(self, host_header: str) -> bool:
        """Return False for a name that a web page may have pointed here by DNS rebinding.

        Such a page sends no `Origin` with GET and can set `X-Forwarded-*`, so only `Host` counts.
        """
        try:
            hostname = _normalize_hostname(urlsplit(f"//{host_header}").hostname or "")
        except ValueError:
            return False
        is_listed = any(fnmatchcase(hostname, pattern) for pattern in self._host_patterns)
        return is_listed or _is_ip_address(hostname)

    def _limit_body(self, receive: Receive) -> Receive:
        """Wrap `receive` to enforce `max_upload` on the body."""
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > self._max_upload_bytes:
                raise self._make_too_large_error()
            return message

        return receive_within_limit

    def _make_too_large_error(self) -> ApiError:
        limit = self._max_upload_bytes.human_readable()
        message = f"The upload is larger than this server's limit of {limit}."
        return ApiError(413, message, param="file")


def _normalize_hostname(hostname: str) -> str:
    return hostname.lower().removesuffix(".")


def _is_ip_address(hostname: str) -> bool:
    try:
        ipaddress.ip_address(hostname)
    except ValueError:
        return False
    return True


def _is_same_origin(headers: Headers) -> bool:
    try:
        return urlsplit(headers["origin"]).netloc == headers.get("host")
    except ValueError:
        return False


def _extract_key_candidates(scope: Scope, headers: Headers) -> list[bytes]:
    """Return every value in the subprotocols and the Authorization header that may be the key."""
    keys = [name.removeprefix(KEY_SUBPROTOCOL_PREFIX) for name in scope.get("subprotocols", ())]
    # A subprotocol cannot contain `/` or `=`, which keys often do, so it may be percent-encoded.
    percent_decoded_keys = [unquote_to_bytes(key) for key in keys]
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(token.strip())
    return percent_decoded_keys + [key.encode("latin-1", "replace") for key in keys]
