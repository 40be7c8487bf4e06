"""The realtime events that the server sends. Each Struct defines the JSON and its OpenAPI schema.

Docstrings and `Meta` descriptions appear in `/openapi.json`. A field that is UNSET is omitted.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from server.audio.live import InputSampleRate
from server.protocols.openai.errors import ErrorDetails
from server.protocols.openai.params import TranscriptionParams
from server.protocols.openai.response_models import Language, TokenLogprob, Usage, WordTimestamp
from server.protocols.openai.session_config import AudioEncoding, TurnDetectionParams


class EffectiveAudioFormat(Struct):
    type: AudioEncoding
    rate: Annotated[InputSampleRate | UnsetType, Meta(description="For `audio/pcm` only.")] = UNSET


class EffectiveAudioInput(Struct):
    format: EffectiveAudioFormat
    transcription: TranscriptionParams
    turn_detection: TurnDetectionParams | None
    noise_reduction: None


class EffectiveAudio(Struct):
    input: EffectiveAudioInput


class EffectiveSession(Struct):
    id: str
    object: Literal["realtime.transcription_session"]
    type: Literal["transcription"]
    audio: EffectiveAudio
    include: list[str]


class ItemContent(Struct):
    type: Literal["input_audio"]


class ConversationItem(Struct):
    id: str
    type: Literal["message"]
    role: Literal["user"]
    content: list[ItemContent]


class EventErrorDetails(ErrorDetails):
    event_id: Annotated[str | None, Meta(description="The client's id for the event at fault.")]


class _BaseEvent(Struct, tag_field="type"):
    event_id: str


class _TurnEvent(_BaseEvent):
    item_id: str


class SessionCreatedEvent(_BaseEvent, tag="session.created"):
    """The first event of every connection."""

    session: EffectiveSession


class SessionUpdatedEvent(_BaseEvent, tag="session.updated"):
    """The settings after a `session.update`."""

    session: EffectiveSession


class BetaSessionUpdatedEvent(SessionUpdatedEvent, tag="transcription_session.updated"):
    """The settings after a `transcription_session.update`."""


class SpeechStartedEvent(_TurnEvent, tag="input_audio_buffer.speech_started"):
    """Server VAD has opened a turn."""

    audio_start_ms: int


class SpeechStoppedEvent(_TurnEvent, tag="input_audio_buffer.speech_stopped"):
    """Server VAD has detected the end of the turn, or a commit or a timeout has ended it."""

    audio_end_ms: int


class CommittedEvent(_TurnEvent, tag="input_audio_buffer.committed"):
    """The turn takes no more audio, and will get a `completed` or a `failed` event."""

    previous_item_id: str | None


class ItemAddedEvent(_BaseEvent, tag="conversation.item.added"):
    """Follows each commit."""

    previous_item_id: str | None
    item: ConversationItem


class DeltaEvent(_TurnEvent, tag="conversation.item.input_audio_transcription.delta"):
    """Whole words that are confirmed."""

    content_index: int
    delta: str
    audio_end_ms: Annotated[
        int, Meta(description="The end of the audio consumed by the step that produced it.")
    ]
    tentative: Annotated[str, Meta(description="The text after it, which may still change.")]
    logprobs: Annotated[
        list[TokenLogprob] | UnsetType,
        Meta(description="If the session included them when the turn started."),
    ] = UNSET


class CompletedEvent(_TurnEvent, tag="conversation.item.input_audio_transcription.completed"):
    """The turn's final transcript, which may correct its deltas."""

    content_index: int
    transcript: str
    languages: list[Language]
    usage: Usage
    words: Annotated[
        list[WordTimestamp] | UnsetType,
        Meta(description="If the session includes them. They are timed from its start."),
    ] = UNSET
    logprobs: Annotated[
        list[TokenLogprob] | UnsetType, Meta(description="If the session includes them.")
    ] = UNSET


class FailedEvent(_TurnEvent, tag="conversation.item.input_audio_transcription.failed"):
    """Replaces `completed` if the turn could not be transcribed. The session continues."""

    content_index: int
    error: ErrorDetails


class ClearedEvent(_BaseEvent, tag="input_audio_buffer.cleared"):
    """The open turn has been dropped."""


class ErrorEvent(_BaseEvent, tag="error"):
    """The session continues, unless the code is `session_expired` or the type is `server_error`."""

    error: EventErrorDetails


ServerEvent = (
    SessionCreatedEvent
    | SessionUpdatedEvent
    | BetaSessionUpdatedEvent
    | SpeechStartedEvent
    | SpeechStoppedEvent
    | CommittedEvent
    | ItemAddedEvent
    | DeltaEvent
    | CompletedEvent
    | FailedEvent
    | ClearedEvent
    | ErrorEvent
)
