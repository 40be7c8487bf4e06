"""The messages between front ends and engines. One ZeroMQ message is a list of these.

A channel is one live session, file or metrics request. A front end never reuses a `channel_id`,
and 0 marks a message that belongs to no channel. Positions count samples at `SAMPLE_RATE` from the
start of the channel.
"""

from collections.abc import Sequence

from msgspec import Struct

from models.types import DecodeOptions, ModelInfo, Token, Transcript


class Message(Struct, tag=True, array_like=True, gc=False):
    channel_id: int


class TurnDetectionConfig(Struct, frozen=True):
    threshold: float = 0.5  # of the speech probability
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500


# From a front end to the engine


class Handshake(Message):
    """Registers a front end, and closes the channels of the process that it replaces."""


class Open(Message):
    """Answered with `Opened` or `Rejected`."""

    is_last_engine: bool = True  # if so, a rejection reaches the client and is counted


class OpenLive(Open):
    pass


class OpenFile(Open):
    pass


class Configure(Message):
    """Keywords and `turn_detection` apply immediately, and the rest from the next turn."""

    model: str
    options: DecodeOptions
    turn_detection: TurnDetectionConfig | None


class Audio(Message):
    pcm: bytes


class Commit(Message):
    """Ends the open turn. Answered with `Committed`, or with `EmptyCommit` if it is too short."""

    request_id: str | None


class EndSpeech(Message):
    """Reports that audio has stopped arriving. Under turn detection, it commits any open turn."""


class Clear(Message):
    """Discards the open turn and any buffered audio. Answered with `Cleared`."""


class Finish(Message):
    """Commits the open turn. Answered with `Finished` once every turn is completed."""


class CreditRequest(Message):
    """Flow control. Answered with `CreditGrant` once the session's backlog is within its limit."""


class FileChunk(Message):
    """At most one window of a file's audio. Answered with `Completed`."""

    chunk_index: int
    model: str
    options: DecodeOptions
    pcm: bytes


class Close(Message):
    """Releases everything that the channel holds. It has no reply."""


class LatencyReport(Message):
    """The latencies of recent deltas, for the engine's histogram."""

    seconds: list[float]


class MetricsRequest(Message):
    pass


# From the engine to a front end


class Ready(Message):
    """The reply to `Handshake`."""

    models: list[ModelInfo]
    prefetch_limits: dict[str, int]  # model name -> the chunks that one file may have outstanding


class Opened(Message):
    pass


class Rejected(Message):
    """The engine already has `limit` channels of the requested type."""

    limit: int


class ChannelError(Message):
    """A failure in the server has ended the channel."""

    reason: str = "The server failed. Its log has the details."
    is_retryable: bool = False


class CreditGrant(Message):
    pass


class Progress(Message):
    """All audio before `position` has a final result, was cleared, or was silence between turns."""

    position: int


class Finished(Message):
    pass


class SpeechStarted(Message):
    turn_index: int
    position: int


class SpeechStopped(Message):
    turn_index: int
    position: int


class Committed(Message):
    turn_index: int


class EmptyCommit(Message):
    request_id: str | None


class Cleared(Message):
    pass


class Delta(Message):
    """Confirmed `text` from the audio before `position`. `partial_text` may still change."""

    turn_index: int
    text: str
    position: int
    partial_text: str
    tokens: Sequence[Token] = ()  # of `text`, if `DecodeOptions.delta_tokens` is set


class Completed(Message):
    """The final transcript of a turn. For a file chunk, `turn_index` is its `chunk_index`."""

    turn_index: int
    transcript: Transcript  # its times are relative to `start_position`
    start_position: int
    sample_count: int


class TurnFailed(Message):
    """Replaces `Completed` for a live turn. The channel stays open."""

    turn_index: int
    error: ChannelError
    start_position: int
    sample_count: int


class MetricsReply(Message):
    text: bytes  # in Prometheus' text format


Control = Configure | Commit | EndSpeech | Clear | Finish | CreditRequest
Request = (
    Audio | Control | FileChunk | Handshake | OpenLive | OpenFile | Close | LatencyReport
    | MetricsRequest
)  # fmt: skip
Reply = (
    Ready | Opened | Rejected | ChannelError | CreditGrant | SpeechStarted | SpeechStopped
    | Committed | EmptyCommit | Cleared | Delta | Completed | TurnFailed | Progress | Finished
    | MetricsReply
)  # fmt: skip
