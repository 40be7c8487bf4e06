"""The front end's side of a live stream, independent of the wire protocol.

Every sample that a session accepts reaches a final transcript, a failed turn or a clear, unless
turn detection finds it silent. Otherwise the session ends with an error that says how much audio
was not transcribed.
"""

import asyncio
import contextlib
import enum
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from models.types import SAMPLE_BYTES, SAMPLE_RATE, DecodeOptions, ModelInfo
from server.audio.container_detector import ContainerDetector
from server.audio.live import LiveDecoder
from server.ipc import messages
from server.ipc.engine_client import Channel
from server.ipc.engine_pool import DRAINING_MESSAGE, EnginePool
from server.ipc.errors import EngineUnavailableError, make_engine_error
from server.process import DRAIN_TIMEOUT_SECONDS
from server.transcription import live_events
from server.transcription.audio_timeout import AudioTimeout
from server.transcription.errors import AudioFormatError, EmptyCommitError, IdleTimeoutError
from server.transcription.live_events import LiveEvent
from server.transcription.live_sender import LiveSender
from server.transcription.spool import Spool, SpoolQuota

logger = logging.getLogger(__name__)

SESSION_DRAIN_TIMEOUT_SECONDS = DRAIN_TIMEOUT_SECONDS - 2  # leaves time to deliver an error
# A drain first reads the audio that is in transit, until it arrives at about real time.
MAX_CATCH_UP_SECONDS = 5
CATCH_UP_INTERVAL_SECONDS = 0.25
MAX_CAUGHT_UP_SAMPLES = int(2 * CATCH_UP_INTERVAL_SECONDS * SAMPLE_RATE)  # per interval
# A real-time client always has some audio in transit when its session closes.
MAX_UNREPORTED_LATE_SAMPLES = SAMPLE_RATE

_PENDING_TURN_CHANGES = {messages.Committed: 1, messages.Completed: -1, messages.TurnFailed: -1}


@dataclass(frozen=True, kw_only=True)
class AudioFormat:
    """The format of a client's mono audio."""

    encoding: str  # audio/pcm (16-bit little-endian), audio/pcmu or audio/pcma
    sample_rate: int


@dataclass(frozen=True, kw_only=True)
class LiveSessionConfig:
    """The resolved settings of a session. With `turn_detection=None`, only commits end turns."""

    model: ModelInfo
    options: DecodeOptions
    audio_format: AudioFormat
    turn_detection: messages.TurnDetectionConfig | None


class EndReason(enum.Enum):
    DISCONNECTED = enum.auto()
    FINISHED = enum.auto()  # every turn has its final transcript
    IDLE_TIMEOUT = enum.auto()  # every turn has its final transcript
    FAILED = enum.auto()


@dataclass(frozen=True, kw_only=True)
class SessionEnd:
    """Why a session ended, and the error to report to the client, if any.

    The audio after `settled_samples` has no result, and `untranscribed_samples` of it had been
    received. That is 0 unless `reason` is `FAILED` or `DISCONNECTED`.
    """

    reason: EndReason
    error: Exception | None
    settled_samples: int
    untranscribed_samples: int

    def describe_untranscribed_audio(self) -> str:
        """Return a sentence for the message of `error`, which is empty if no audio was lost."""
        if not self.untranscribed_samples:
            return ""
        return _describe_untranscribed_audio(self.settled_samples, self.untranscribed_samples)


class InputReader(Protocol):
    """Passes a client's input to its session."""

    @property
    def has_unread_input(self) -> bool:
        """Whether input has arrived that has not been passed on yet."""

    async def run(self) -> None:
        """Read until cancelled."""


class LiveSession:
    """Sends one client's audio and commands to the engine, and emits its replies as events.

    `on_event` is called synchronously and must not block. After `idle_timeout` seconds without
    activity, or when `draining` is set, the session finishes its turns and ends.
    """

    def __init__(
        self,
        *,
        channel: Channel,
        spool: Spool,
        config: LiveSessionConfig,
        on_event: Callable[[LiveEvent], None],
        idle_timeout: float,
        draining: asyncio.Event,
    ) -> None:
        # The channel references this session. Storing the channel would create a reference cycle.
        self._engine_client = channel.client
        self._channel_id = channel.id
        self.sender = LiveSender(channel.client, channel.id, spool)
        self.audio_timeout = AudioTimeout()
        self._config = config
        self._engine_config: messages.Configure | None = None
        self._on_event = on_event
        self._idle_timeout = idle_timeout
        self._draining = draining
        self._decoder = _create_decoder(config.audio_format)
        self._container_detector = _create_container_detector(config.audio_format)
        self._end: asyncio.Future[SessionEnd] = asyncio.get_running_loop().create_future()
        self._last_activity_time = time.monotonic()
        self._received_samples = 0
        self._settled_samples = 0  # see `messages.Progress`
        self._pending_turn_count = 0  # committed, and not yet completed or failed
        self._is_accepting_input = True
        self._has_finished = asyncio.Event()
        channel.set_reply_handler(self._on_reply)
        self.configure(config)

    # Lifecycle

    async def run(self, reader: InputReader) -> SessionEnd:
        """Run `reader` and the timeouts until the session ends."""
        functions: list[Callable[[], Awaitable[None]]] = [
            reader.run,
            self.sender.run,
            self._enforce_audio_timeout,
            self._finish_on_idle_timeout,
            partial(self._finish_on_drain, reader),
        ]
        async with asyncio.TaskGroup() as task_group:
            tasks = [task_group.create_task(self._run_or_fail(function)) for function in functions]
            session_end = await self._end
            for task in tasks:
                task.cancel()
        return session_end

    def end(self, reason: EndReason, error: Exception | None = None) -> None:
        """Stop emitting events and make `run` return. Only the first call has an effect."""
        if self._end.done():
            return
        self._is_accepting_input = False
        has_lost_audio = reason in (EndReason.FAILED, EndReason.DISCONNECTED)
        session_end = SessionEnd(
            reason=reason,
            error=error,
            settled_samples=self._settled_samples,
            untranscribed_samples=self._unsettled_samples if has_lost_audio else 0,
        )
        self._end.set_result(session_end)

    def fail(self, error: Exception) -> None:
        """Log the unexpected `error` with its traceback, and end the session."""
        logger.error("A live session failed with an unexpected exception", exc_info=error)
        self.end(EndReason.FAILED, error)

    def reset_idle_timer(self) -> None:
        """Record client activity. Audio, commands and the engine's replies do so implicitly."""
        self._last_activity_time = time.monotonic()

    @property
    def _unsettled_samples(self) -> int:
        return self._received_samples - self._settled_samples

    async def _run_or_fail(self, function: Callable[[], Awaitable[None]]) -> None:
        try:
            await function()
        except Exception as error:
            self.fail(error)

    async def _enforce_audio_timeout(self) -> None:
        while True:
            await self.audio_timeout.wait_for_expiry()
            if self._config.turn_detection:
                self._send_command(messages.EndSpeech(self._channel_id))

    async def _finish_on_idle_timeout(self) -> None:
        await self._wait_until_idle()
        if self.sender.is_paused:
            message = f"The client has not read its events for {self._idle_timeout:g} s."
            self.end(EndReason.FAILED, IdleTimeoutError(message))
            return
        is_complete = await self._finish_turns()
        message = f"Nothing has happened on this session for {self._idle_timeout:g} s."
        reason = EndReason.IDLE_TIMEOUT if is_complete else EndReason.FAILED
        self.end(reason, IdleTimeoutError(message))

    async def _wait_until_idle(self) -> None:
        """Wait for `idle_timeout` seconds without activity, while the engine owes no reply."""
        while True:
            remaining_seconds = self._last_activity_time + self._idle_timeout - time.monotonic()
            if remaining_seconds > 0:
                await asyncio.sleep(remaining_seconds)
            elif self.sender.is_paused or not (self.sender.has_backlog or self._pending_turn_count):
                return
            else:
                self.reset_idle_timer()

    async def _finish_on_drain(self, reader: InputReader) -> None:
        await self._draining.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SESSION_DRAIN_TIMEOUT_SECONDS):
                has_caught_up = await self._catch_up(reader)
                if await self._finish_turns() and has_caught_up:
                    self.end(EndReason.FINISHED)
        self.end(EndReason.FAILED, EngineUnavailableError(DRAINING_MESSAGE))

    async def _catch_up(self, reader: InputReader) -> bool:
        """Accept the input that is in transit. Return False if it exceeds MAX_CATCH_UP_SECONDS."""
        for _ in range(round(MAX_CATCH_UP_SECONDS / CATCH_UP_INTERVAL_SECONDS)):
            max_samples = self._received_samples + MAX_CAUGHT_UP_SAMPLES
            await asyncio.sleep(CATCH_UP_INTERVAL_SECONDS)
            if self._received_samples <= max_samples and not reader.has_unread_input:
                return True
        return False

    async def _finish_turns(self) -> bool:
        """Stop accepting input, commit the open turn, and wait for every final transcript.

        Return whether the client has lost no audio, other than MAX_UNREPORTED_LATE_SAMPLES.
        """
        self._send_command(messages.Finish(self._channel_id))
        self._is_accepting_input = False
        await self._has_finished.wait()
        return self._unsettled_samples <= MAX_UNREPORTED_LATE_SAMPLES

    # Input

    def get_models(self) -> list[ModelInfo]:
        """Return the models that `configure` can select."""
        return self._engine_client.get_models()

    def configure(self, config: LiveSessionConfig) -> None:
        """Apply the format, keywords and turn detection now, and the rest from the next turn."""
        self.reset_idle_timer()
        if config.audio_format != self._config.audio_format:
            self._flush_decoder()
            self._decoder = _create_decoder(config.audio_format)
            self._container_detector = _create_container_detector(config.audio_format)
        if config.turn_detection:
            self.audio_timeout.silence_seconds = config.turn_detection.silence_duration_ms / 1000
        self._config = config
        engine_config = messages.Configure(
            channel_id=self._channel_id,
            model=config.model.name,
            options=config.options,
            turn_detection=config.turn_detection,
        )
        if engine_config != self._engine_config:  # a repeat would use up the rate limit
            self._engine_config = engine_config
            self._send_command(engine_config)

    def validate_audio(self, audio: bytes) -> bool:
        """Return whether to append the frame `audio`. The start of a file emits `InputRejected`."""
        if (container_name := self._container_detector.detect_container(audio)) is None:
            return True
        audio_format = self._config.audio_format
        error = AudioFormatError(
            f"The audio is in {container_name} format, but the session expects raw mono "
            f"{audio_format.encoding} at {audio_format.sample_rate} Hz. Decode it first, or upload "
            "it as a file."
        )
        self._on_event(live_events.InputRejected(request_id=None, error=error))
        return False

    def split_audio(self, audio: bytes) -> Iterator[bytes]:
        """Yield slices of at most one second, so that flow control applies within a frame."""
        slice_bytes = self._decoder.bytes_per_second
        for start in range(0, len(audio), slice_bytes):
            yield audio[start : start + slice_bytes]

    def append_audio(self, audio: bytes) -> None:
        """Decode `audio`, which may end within a sample, and send it to the engine.

        This never blocks. The caller must check `sender.is_full` between calls, and pass large
        frames through `split_audio`.
        """
        self._last_activity_time = now = time.monotonic()
        if pcm := self._decoder.decode(audio):
            self.audio_timeout.record_audio(now, len(pcm) / (SAMPLE_BYTES * SAMPLE_RATE))
            self._send_audio(pcm, now)

    def commit(self, request_id: str | None = None) -> None:
        """End the open turn. If it is too short, `InputRejected` returns `request_id`."""
        self.reset_idle_timer()
        self._container_detector.reset()
        self._send_command(messages.Commit(self._channel_id, request_id))

    def clear(self) -> None:
        """Discard the open turn. Committed turns still complete."""
        self.reset_idle_timer()
        self._container_detector.reset()
        self._send_command(messages.Clear(self._channel_id))

    def _send_audio(self, pcm: bytes, now: float) -> None:
        self._received_samples += len(pcm) // SAMPLE_BYTES
        if self._is_accepting_input:
            self.sender.send_audio(pcm, now)

    def _flush_decoder(self) -> None:
        if pcm := self._decoder.flush():
            self._send_audio(pcm, time.monotonic())

    def _send_command(self, command: messages.Control) -> None:
        self._flush_decoder()
        if self._is_accepting_input:
            self.sender.send_command(command)

    # Output

    def _on_reply(self, reply: messages.Reply) -> None:
        if self._end.done():
            return
        self._last_activity_time = time.monotonic()
        if isinstance(reply, messages.Delta):
            self._emit_delta(reply)
        elif isinstance(reply, messages.CreditGrant):
            self.sender.add_credit()
        elif isinstance(reply, messages.Progress):
            self._settled_samples = reply.position
        elif isinstance(reply, messages.Finished):
            self._has_finished.set()
        elif isinstance(reply, messages.ChannelError):
            self.end(EndReason.FAILED, make_engine_error(reply))
        else:
            self._pending_turn_count += _PENDING_TURN_CHANGES.get(type(reply), 0)
            self._on_event(_convert_reply(reply))

    def _emit_delta(self, reply: messages.Delta) -> None:
        self._on_event(
            live_events.TextDelta(
                turn_index=reply.turn_index,
                text=reply.text,
                partial_text=reply.partial_text,
                audio_end_ms=_convert_samples_to_ms(reply.position),
                tokens=reply.tokens,
            )
        )
        self.sender.record_latency(reply.position, self._last_activity_time)


@contextlib.asynccontextmanager
async def open_live_session(
    engine_pool: EnginePool,
    config: LiveSessionConfig,
    *,
    spool_quota: SpoolQuota,
    on_event: Callable[[LiveEvent], None],
    idle_timeout: float,
) -> AsyncIterator[LiveSession]:
    """Yield a session that holds a stream slot until the context exits, or raise `EngineError`."""
    async with engine_pool.admit_stream() as channel:
        with contextlib.closing(Spool(spool_quota)) as spool:
            yield LiveSession(
                channel=channel,
                spool=spool,
                config=config,
                on_event=on_event,
                idle_timeout=idle_timeout,
                draining=engine_pool.draining,
            )


def _create_decoder(audio_format: AudioFormat) -> LiveDecoder:
    return LiveDecoder(audio_format.encoding, audio_format.sample_rate)


def _create_container_detector(audio_format: AudioFormat) -> ContainerDetector:
    return ContainerDetector(audio_format.encoding, audio_format.sample_rate)


def _convert_reply(reply: messages.Reply) -> LiveEvent:
    match reply:
        case messages.SpeechStarted():
            return live_events.SpeechStarted(
                turn_index=reply.turn_index, audio_start_ms=_convert_samples_to_ms(reply.position)
            )
        case messages.SpeechStopped():
            return live_events.SpeechStopped(
                turn_index=reply.turn_index, audio_end_ms=_convert_samples_to_ms(reply.position)
            )
        case messages.Committed():
            return live_events.TurnCommitted(turn_index=reply.turn_index)
        case messages.Completed():
            return live_events.TurnCompleted(
                turn_index=reply.turn_index,
                transcript=reply.transcript,
                start_seconds=reply.start_position / SAMPLE_RATE,
                duration_seconds=reply.sample_count / SAMPLE_RATE,
            )
        case messages.TurnFailed():
            loss = _describe_untranscribed_audio(reply.start_position, reply.sample_count)
            failure = make_engine_error(replace(reply.error, reason=f"{reply.error.reason} {loss}"))
            return live_events.TurnFailed(turn_index=reply.turn_index, error=failure)
        case messages.Cleared():
            return live_events.BufferCleared()
        case messages.EmptyCommit():
            error = EmptyCommitError("The buffer holds less than 100 ms of audio.")
            return live_events.InputRejected(request_id=reply.request_id, error=error)
    raise TypeError(f"A live session cannot receive a {type(reply).__name__} reply")


def _describe_untranscribed_audio(start_position: int, sample_count: int) -> str:
    return (
        f"{sample_count / SAMPLE_RATE:.2f} s of received audio, starting at "
        f"{start_position / SAMPLE_RATE:.2f} s, were not transcribed."
    )


def _convert_samples_to_ms(sample_count: int) -> int:
    return sample_count * 1000 // SAMPLE_RATE
