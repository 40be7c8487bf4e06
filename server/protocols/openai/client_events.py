"""The realtime events that clients send. Their docstrings appear in `/openapi.json`."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from server.protocols.openai.errors import ApiError

T = TypeVar("T")

MAX_SESSION_UPDATE_BYTES = 1 << 19
MAX_EVENT_ID_CHARACTERS = 512
MAX_PARSER_MESSAGE_CHARACTERS = 200  # the message may quote the client's input


class _BaseEvent(Struct, tag_field="type", kw_only=True):
    event_id: str | None = None


class SessionUpdateEvent(_BaseEvent, tag="session.update"):
    """An absent key keeps its value. Null restores the default, or turns off `turn_detection`.
    The model, language and prompt apply from the next turn, and keywords at once."""

    session: msgspec.Raw  # parsed by `parse_session_update`, after its size has been checked


class BetaSessionUpdateEvent(SessionUpdateEvent, tag="transcription_session.update"):
    """The beta protocol's name for `session.update`."""


class AppendEvent(_BaseEvent, tag="input_audio_buffer.append"):
    """Audio in the session's format, of any size."""

    audio: bytes


class CommitEvent(_BaseEvent, tag="input_audio_buffer.commit"):
    """Ends the turn, also under server VAD. It must hold 100 ms of audio."""


class ClearEvent(_BaseEvent, tag="input_audio_buffer.clear"):
    """Drops the open turn. Committed turns still complete."""


class _UntypedEvent(Struct):
    event_id: str | None = None


ClientEvent = SessionUpdateEvent | BetaSessionUpdateEvent | AppendEvent | CommitEvent | ClearEvent

_decode_event = msgspec.json.Decoder(ClientEvent).decode
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def parse_event(text: str) -> ClientEvent:
    """Parse one text frame, or raise `ApiError`."""
    return _parse_json(_decode_event, text)


def parse_session_update(session: msgspec.Raw) -> dict[str, Any]:
    """Parse the `session` field of a `SessionUpdateEvent`, or raise `ApiError`."""
    if len(session) > MAX_SESSION_UPDATE_BYTES:
        message = f"`session` is over {MAX_SESSION_UPDATE_BYTES} bytes."
        raise ApiError(400, message, param="session", code="invalid_value")
    return _parse_json(_decode_object, session)


def extract_event_id(text: str) -> str | None:
    """Return the truncated `event_id` of a text frame, even if the event is otherwise invalid."""
    try:
        return truncate_event_id(msgspec.json.decode(text, type=_UntypedEvent).event_id)
    except (msgspec.DecodeError, RecursionError):
        return None


def truncate_event_id(event_id: str | None) -> str | None:
    """Bound the length of a client's `event_id`, which is stored and echoed in errors."""
    return event_id and event_id[:MAX_EVENT_ID_CHARACTERS]


def _parse_json(decode: Callable[[Any], T], text: str | msgspec.Raw) -> T:
    try:
        return decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        reason = str(error)[:MAX_PARSER_MESSAGE_CHARACTERS]
        raise ApiError(400, f"Invalid event: {reason}", code="invalid_event") from None
