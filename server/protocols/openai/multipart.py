"""Reads the multipart body of a file request."""

import contextlib
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator

from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser, MultipartPart
from starlette.requests import Request

from server.protocols.openai.errors import ApiError

logger = logging.getLogger(__name__)

FILE_FIELD = "file"
FORM_LIMITS = {"max_files": 8, "max_fields": 1200, "max_part_size": 1 << 16}
# All fields and part headers. The longest prompt and keywords take 864,000 bytes in UTF-8.
MAX_FORM_TEXT_BYTES = 1 << 20
MISSING_FILE_MESSAGE = f"Send the audio as a multipart file named `{FILE_FIELD}`."
_LIST_SUFFIX = re.compile(r"(\[\d*\])?")


class _FormParser(MultiPartParser):
    """Keeps the content of one FILE_FIELD part, and at most MAX_FORM_TEXT_BYTES of text."""

    _audio_part: MultipartPart | None = None
    _text_bytes = 0

    def on_header_end(self) -> None:
        name, value = self._current_partial_header_name, self._current_partial_header_value
        self._count_text_bytes(len(name) + len(value))
        super().on_header_end()

    def on_headers_finished(self) -> None:
        part = self._current_part
        _, options = parse_options_header(part.content_disposition)
        # Without a filename, Starlette would decode the audio as text.
        if options.get(b"name") == FILE_FIELD.encode() and b"filename" not in options:
            part.content_disposition = f'form-data; name="{FILE_FIELD}"; filename=""'.encode()
        super().on_headers_finished()
        if part.file and not self._audio_part and _is_list_key(part.field_name, FILE_FIELD):
            self._audio_part = part

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if not self._current_part.file:
            self._count_text_bytes(end - start)
        elif self._current_part is not self._audio_part:
            return
        super().on_part_data(data, start, end)

    def _count_text_bytes(self, byte_count: int) -> None:
        self._text_bytes += byte_count
        if self._text_bytes > MAX_FORM_TEXT_BYTES:
            limit = f"{MAX_FORM_TEXT_BYTES >> 20} MiB"
            raise MultiPartException(f"The form's fields and part headers exceed {limit} in total.")


def check_content_type(request: Request) -> None:
    """Raise `ApiError` unless the body of `request` is a multipart form."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, MISSING_FILE_MESSAGE, param=FILE_FIELD)


@contextlib.asynccontextmanager
async def read_form(headers: Headers, body: AsyncGenerator[bytes, None]) -> AsyncIterator[FormData]:
    """Yield the form in `body`, or raise `ApiError`. Its files are closed on exit."""
    try:
        form_data = await _FormParser(headers, body, **FORM_LIMITS).parse()
    except MultiPartException as error:
        cause = f" {error.__cause__}." if error.__cause__ else ""
        raise ApiError(400, error.message + cause) from None
    except OSError as error:
        logger.error("Cannot write an upload to the temporary directory (TMPDIR): %s", error)
        message = f"The server cannot write to its temporary directory: {error.strerror}."
        raise ApiError(507, message, code="insufficient_storage") from None
    try:
        yield form_data
    finally:
        await form_data.close()


def get_audio_file(form_data: FormData) -> UploadFile:
    """Return the FILE_FIELD part, or raise `ApiError` unless there is exactly one."""
    match get_list_field(form_data, FILE_FIELD):
        case [UploadFile() as file]:
            return file
        case [_, _, *_] as parts:
            message = f"The form has {len(parts)} `{FILE_FIELD}` parts. Send one in each request."
            raise ApiError(400, message, param=FILE_FIELD, code="invalid_value")
    raise ApiError(400, MISSING_FILE_MESSAGE, param=FILE_FIELD)


def get_list_field(form_data: FormData, name: str) -> list[UploadFile | str]:
    """Return the non-empty values of `name`, `name[]` and `name[INDEX]`, in the form's order."""
    items = form_data.multi_items()
    return [value for key, value in items if value != "" and _is_list_key(key, name)]


def _is_list_key(key: str, name: str) -> bool:
    return key.startswith(name) and _LIST_SUFFIX.fullmatch(key, len(name)) is not None
