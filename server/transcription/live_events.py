"""The events of a `LiveSession`. Turn indices and times count from the start of the session."""

from collections.abc import Sequence

from msgspec import Struct

from models.types import Token, Transcript
from server.ipc.errors import EngineError
from server.transcription.errors import TranscriptionError


class SpeechStarted(Struct, kw_only=True, gc=False):
    """Turn detection has opened a turn."""

    turn_index: int
    audio_start_ms: int


class SpeechStopped(Struct, kw_only=True, gc=False):
    """Turn detection, a commit or the audio timeout has ended the speech of a turn."""

    turn_index: int
    audio_end_ms: int


class TurnCommitted(Struct, kw_only=True, gc=False):
    """The turn accepts no more audio. A `TurnCompleted` or a `TurnFailed` will follow."""

    turn_index: int


class TextDelta(Struct, kw_only=True, gc=False):
    """Words that are appended to the text of a turn, and never retracted."""

    turn_index: int
    text: str
    partial_text: str  # the text after `text`, which may still change
    audio_end_ms: int  # the end of the audio that the model has consumed
    tokens: Sequence[Token] = ()  # of `text`, if `DecodeOptions.delta_tokens` is set


class TurnCompleted(Struct, kw_only=True):
    """The final transcript of a turn."""

    turn_index: int
    transcript: Transcript  # its word times count from `start_seconds`
    start_seconds: float
    duration_seconds: float


class TurnFailed(Struct, kw_only=True):
    """A committed turn has no transcript. Later turns are unaffected."""

    turn_index: int
    error: EngineError


class BufferCleared(Struct, gc=False):
    """`LiveSession.clear` has discarded the open turn."""


class InputRejected(Struct, kw_only=True):
    """A commit or a frame of audio had no effect."""

    request_id: str | None
    error: TranscriptionError


LiveEvent = (
    SpeechStarted
    | SpeechStopped
    | TurnCommitted
    | TextDelta
    | TurnCompleted
    | TurnFailed
    | BufferCleared
    | InputRejected
)
