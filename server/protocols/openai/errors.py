"""OpenAI's error body, and the mapping from every exception to it."""

import logging
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import FastAPI, Response
from msgspec import Meta, Struct
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from models.text.validation import format_validation_error
from server.ipc import errors as engine_errors
from server.protocols.json_response import JsonResponse
from server.transcription import errors as transcription_errors

logger = logging.getLogger(__name__)

ErrorType = Literal[
    "invalid_request_error",
    "authentication_error",
    "permission_error",
    "rate_limit_error",
    "server_error",
]

RETRYABLE_STATUSES = (429, 503)
_ERROR_TYPES_BY_STATUS: dict[int, ErrorType] = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
}


class ErrorDetails(Struct):
    message: str
    type: ErrorType
    param: Annotated[str | None, Meta(description="The field at fault.")]
    code: Annotated[
        str | None,
        Meta(
            description="Such as `invalid_api_key`, `model_not_found`, `server_full` or "
            "`engine_unavailable`."
        ),
    ]


class ErrorResponse(Struct):
    """The body of every failure. It is also the last event of a stream that fails."""

    error: ErrorDetails


class ApiError(Exception):
    """An error in OpenAI's terms: an HTTP `status`, the invalid `param`, and an error `code`."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        default_type: ErrorType = "server_error" if status >= 500 else "invalid_request_error"
        error_type = _ERROR_TYPES_BY_STATUS.get(status, default_type)
        self.status = status
        self.details = ErrorDetails(message=message, type=error_type, param=param, code=code)


@dataclass(frozen=True, kw_only=True)
class _ErrorMapping:
    status: int = 400
    param: str | None = None
    code: str | None = None


_ERROR_MAPPINGS: dict[type[Exception], _ErrorMapping] = {
    transcription_errors.ModelNotFoundError: _ErrorMapping(
        status=404, param="model", code="model_not_found"
    ),
    transcription_errors.LanguageNotSupportedError: _ErrorMapping(
        param="language", code="unsupported_language"
    ),
    transcription_errors.KeywordLimitError: _ErrorMapping(param="keywords", code="invalid_value"),
    transcription_errors.TranslationNotSupportedError: _ErrorMapping(
        param="model", code="unsupported_value"
    ),
    transcription_errors.WordTimestampsNotSupportedError: _ErrorMapping(
        param="timestamp_granularities", code="unsupported_value"
    ),
    transcription_errors.InvalidAudioError: _ErrorMapping(param="file", code="invalid_audio"),
    transcription_errors.AudioFormatError: _ErrorMapping(param="audio", code="invalid_audio"),
    transcription_errors.EmptyCommitError: _ErrorMapping(code="input_audio_buffer_commit_empty"),
    transcription_errors.InvalidFrameError: _ErrorMapping(code="invalid_frame"),
    transcription_errors.IdleTimeoutError: _ErrorMapping(code="session_expired"),
    engine_errors.CapacityExceededError: _ErrorMapping(status=429, code="server_full"),
    engine_errors.InternalEngineError: _ErrorMapping(status=500),
    engine_errors.EngineUnavailableError: _ErrorMapping(status=503, code="engine_unavailable"),
}

# These are reported to the client without a traceback in the log. Any other exception is a bug.
EXPECTED_ERRORS = (ApiError, transcription_errors.TranscriptionError, engine_errors.EngineError)


def convert_error(error: Exception) -> ApiError:
    """Return `error` in OpenAI's terms. The text of an unexpected exception is not disclosed."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if mapping := _ERROR_MAPPINGS.get(type(error)):
        return ApiError(mapping.status, str(error), param=mapping.param, code=mapping.code)
    return ApiError(500, engine_errors.INTERNAL_ERROR_MESSAGE)


def convert_validation_error(error: ValidationError) -> ApiError:
    """Return a 400 error that names the first invalid field."""
    field, message = format_validation_error(error)[0]
    return ApiError(400, f"Invalid `{field}`: {message}.", param=field, code="invalid_value")


def report_stream_error(error: Exception) -> ErrorResponse:
    """Return the last event of a streamed response that fails, and log `error` if it is a bug."""
    if not isinstance(error, EXPECTED_ERRORS):
        logger.error("A streamed response failed with an unexpected exception", exc_info=error)
    return ErrorResponse(convert_error(error).details)


def build_error_response(error: Exception) -> Response:
    """Return the HTTP response that reports `error`."""
    api_error = convert_error(error)
    headers = {"Retry-After": "1"} if api_error.status in RETRYABLE_STATUSES else None
    return JsonResponse(ErrorResponse(api_error.details), api_error.status, headers)


def install_error_handlers(app: FastAPI) -> None:
    """Answer every exception with OpenAI's error body."""

    async def handle_error(_: HTTPConnection, error: Exception) -> Response:
        return build_error_response(error)

    # Starlette re-raises after the handler for `Exception` only, and uvicorn logs the traceback.
    for error_type in (*EXPECTED_ERRORS, HTTPException, Exception):
        app.add_exception_handler(error_type, handle_error)
