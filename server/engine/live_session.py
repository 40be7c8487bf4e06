"""A live session in the engine: splits its audio into turns, and transcribes them in order.

The VAD may run ahead of the model, but only the oldest turn has a model stream. A session therefore
uses at most one slot, and the text of two turns never interleaves. An error in a model stream
fails only its turn. An error in turn detection fails the session.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cuda_cache.lease import Lease
from models.auxiliary.silero import VAD_WINDOW_SAMPLES
from models.auxiliary.vad import VadStream
from models.types import SAMPLE_BYTES, SAMPLE_RATE, Token, Transcript
from server.engine.endpointing import TurnDetector
from server.engine.errors import make_channel_error
from server.engine.loading import LoadedModels
from server.engine.metrics import TrafficStats
from server.engine.turn import Turn, TurnContext
from server.ipc import messages

MIN_COMMIT_SAMPLES = SAMPLE_RATE // 10
MAX_MANUAL_TURN_SAMPLES = 3600 * SAMPLE_RATE
# Kept between turns, in case the client commits audio that the VAD classified as silence.
RETAINED_SILENCE_SAMPLES = 5 * SAMPLE_RATE
# Must exceed a model's window, because a stream buffers a whole window before it frees any.
MAX_BACKLOG_SAMPLES = 40 * SAMPLE_RATE


@dataclass(frozen=True, kw_only=True, slots=True)
class _VadCallbacks:
    """A `VadListener` with its own `on_error`, because the session is the `StreamListener`."""

    on_vad_output: Callable[..., None]
    on_error: Callable[..., None]


class EngineLiveSession:
    """The engine's side of one live channel. Positions count samples from the channel's start."""

    def __init__(
        self,
        channel_id: int,
        send: Callable[[messages.Reply], None],
        loaded: LoadedModels,
        traffic: TrafficStats,
    ) -> None:
        self.lease = Lease()
        self._channel_id = channel_id
        self._send = send
        self._loaded = loaded
        self._traffic = traffic
        self._config: messages.Configure  # the first message of every session
        self._inbox: deque[messages.Audio | messages.Control] = deque()
        self._buffer = bytearray()  # audio that has not been fed to a turn
        self._buffer_start = 0
        self._received_samples = 0
        self._reported_position = 0  # in the last `Progress`
        self._turns: deque[Turn] = deque()  # those without a final transcript, oldest first
        self._open_turn: Turn | None = None  # the newest turn, while it still receives audio
        self._turn_context: TurnContext | None = None  # of the last completed turn
        self._turn_count = 0
        self._vad_stream: VadStream | None = None
        self._turn_detector: TurnDetector | None = None
        self._pending_credit_requests = 0
        self._is_finishing = False
        self._is_advancing_turns = False
        self.lease.add_cleanup(self._close_streams)

    # Messages from the front end

    def append_audio(self, audio: messages.Audio) -> None:
        if self._inbox:
            self._inbox.append(audio)
        else:
            self._process_audio(audio.pcm)

    def handle_command(self, command: messages.Control) -> None:
        self._inbox.append(command)
        self._process_inbox()

    def grant_credits(self) -> bool:
        """Grant pending credits if the backlog is at most `MAX_BACKLOG_SAMPLES`.

        Return True if no credit request or message is pending, or the session is closed.
        """
        if self.lease.is_released:
            return True
        backlog_samples = self._received_samples - self._buffer_start
        backlog_samples += sum(turn.backlog_samples for turn in self._turns)
        if backlog_samples <= MAX_BACKLOG_SAMPLES:
            for _ in range(self._pending_credit_requests):
                self._send(messages.CreditGrant(self._channel_id))
            self._pending_credit_requests = 0
            self._report_progress()  # silence between turns has no other reply
        return not (self._pending_credit_requests or self._inbox)

    def _process_inbox(self) -> None:
        while self._inbox:
            message = self._inbox[0]
            # A command applies to the audio before it, so it waits for the VAD to process that.
            is_vad_behind = self._vad_stream and self._vad_stream.pending_window_count
            if is_vad_behind and not isinstance(message, messages.Audio):
                return
            match self._inbox.popleft():
                case messages.Audio(pcm=pcm):
                    self._process_audio(pcm)
                case messages.Configure() as config:
                    self._configure(config)
                case messages.Commit(request_id=request_id):
                    self._commit(request_id)
                case messages.EndSpeech():
                    self._end_speech()
                case messages.Clear():
                    self._clear()
                case messages.Finish():
                    self._finish()
                case messages.CreditRequest():
                    self._pending_credit_requests += 1

    def _process_audio(self, pcm: bytes) -> None:
        sample_count = len(pcm) // SAMPLE_BYTES
        self._traffic.sample_count += sample_count
        self._received_samples += sample_count
        if self._vad_stream:
            self._buffer += pcm
            is_vad_pending = self._vad_stream.feed(pcm)
            if self._open_turn and not is_vad_pending:
                self._open_turn.feed(self._pop_audio(self._received_samples))
            return
        turn = self._open_turn or self._start_turn(self._buffer_start)
        if self._buffer:  # left from before turn detection was disabled
            turn.feed(self._pop_audio(self._received_samples - sample_count))
        turn.feed(pcm)
        self._buffer_start = self._received_samples
        if self._received_samples - turn.start_position >= MAX_MANUAL_TURN_SAMPLES:
            self._end_turn(turn, self._received_samples)

    def _configure(self, config: messages.Configure) -> None:
        self._config = config
        if self._open_turn:
            self._open_turn.set_keywords(config.options.keywords)
        if config.turn_detection is None:
            self._stop_turn_detection()
        elif self._turn_detector:
            self._turn_detector.configure(config.turn_detection)
        else:
            self._turn_detector = TurnDetector(
                config.turn_detection, self._received_samples, self._open_turn is not None
            )
            listener = _VadCallbacks(on_vad_output=self._on_vad_output, on_error=self._on_vad_error)
            self._vad_stream = VadStream(self._loaded.auxiliary.vad, listener)

    def _commit(self, request_id: str | None) -> None:
        start_position = self._open_turn.start_position if self._open_turn else self._buffer_start
        if self._received_samples - start_position < MIN_COMMIT_SAMPLES:
            self._send(messages.EmptyCommit(self._channel_id, request_id))
        else:
            self._force_turn_end(self._open_turn or self._start_turn(start_position))

    def _end_speech(self) -> None:
        if self._turn_detector and self._open_turn:
            self._force_turn_end(self._open_turn)

    def _finish(self) -> None:
        self._is_finishing = True
        if self._open_turn:
            self._force_turn_end(self._open_turn)
        else:
            self._discard_audio(self._received_samples)  # silence between turns
            self._advance_turns()

    def _clear(self) -> None:
        if self._open_turn:
            self._turns.pop().close()
            self._open_turn = None
        if self._turn_detector:
            self._turn_detector.reset()
        self._discard_audio(self._received_samples)
        self._send(messages.Cleared(self._channel_id))
        self._report_progress()

    # VadListener

    def _on_vad_output(self, probabilities: list[float]) -> None:
        detector = self._turn_detector
        assert detector
        padding_samples = detector.prefix_padding_samples
        for position in detector.process_probabilities(probabilities):
            if turn := self._open_turn:
                self._send(messages.SpeechStopped(self._channel_id, turn.index, position))
                turn.ends_at_pause = True
                self._end_turn(turn, position)
            else:
                start = max(self._buffer_start, position - VAD_WINDOW_SAMPLES - padding_samples)
                turn = self._start_turn(start)
                self._send(messages.SpeechStarted(self._channel_id, turn.index, start))
        if self._open_turn:
            # A turn ends at the end of a window, so the next window belongs to it in any case.
            end = min(self._received_samples, detector.position + VAD_WINDOW_SAMPLES)
            self._open_turn.feed(self._pop_audio(end))
        else:
            retained_samples = max(RETAINED_SILENCE_SAMPLES, padding_samples)
            self._discard_audio(max(self._buffer_start, detector.position - retained_samples))
        if self._inbox:
            self._process_inbox()

    def _on_vad_error(self, error: Exception) -> None:
        self._send(make_channel_error(self._channel_id, error))
        self.lease.release()

    # StreamListener

    def on_text(
        self, text: str, consumed_samples: int, partial_text: str = "", tokens: Sequence[Token] = ()
    ) -> None:
        turn = self._turns[0]
        position = turn.start_position + consumed_samples
        self._send(
            messages.Delta(self._channel_id, turn.index, text, position, partial_text, tokens)
        )

    def on_final(self, transcript: Transcript) -> None:
        turn = self._turns.popleft()
        assert turn.end_position is not None
        self._turn_context = turn.get_context()
        completed = messages.Completed(
            self._channel_id,
            turn_index=turn.index,
            transcript=transcript,
            start_position=turn.start_position,
            sample_count=turn.end_position - turn.start_position,
        )
        self._send(completed)
        self._advance_turns()

    def on_error(self, error: Exception) -> None:
        self._turns[0].fail(make_channel_error(self._channel_id, error))
        self._advance_turns()

    # Turns and their audio

    def _start_turn(self, position: int) -> Turn:
        self._discard_audio(position)
        turn = self._open_turn = Turn(
            index=self._turn_count,
            start_position=position,
            model=self._loaded.models[self._config.model],
            options=self._config.options,
        )
        self._turn_count += 1
        self._turns.append(turn)
        self._advance_turns()
        return turn

    def _end_turn(self, turn: Turn, position: int) -> None:
        self._open_turn, turn.end_position = None, position
        self._send(messages.Committed(self._channel_id, turn.index))
        turn.feed(self._pop_audio(position), is_last=True)
        self._advance_turns()

    def _force_turn_end(self, turn: Turn) -> None:
        """End `turn` at the last received sample, even if the VAD still detects speech."""
        if self._turn_detector and self._turn_detector.is_speaking:
            self._turn_detector.reset()
            self._send(messages.SpeechStopped(self._channel_id, turn.index, self._received_samples))
        self._end_turn(turn, self._received_samples)

    def _advance_turns(self) -> None:
        """Advance the oldest turn until it must wait, or report that the session is finished."""
        if self._is_advancing_turns:
            return  # a stream ended as it started; recursing could overflow the stack
        self._is_advancing_turns = True
        while self._turns and self._advance_turn(self._turns[0]):
            pass
        self._is_advancing_turns = False
        self._report_progress()
        if self._is_finishing and not self._turns:
            self._send(messages.Finished(self._channel_id))

    def _advance_turn(self, turn: Turn) -> bool:
        """Start the oldest `turn`, or report its failure. Return False if it must wait."""
        if turn.error is None and turn.stream is None:
            turn.start_stream(self, self._turn_context)
        elif turn.error and turn is not self._open_turn:  # clients expect `Committed` first
            self._turns.popleft()
            assert turn.end_position is not None
            failed = messages.TurnFailed(
                self._channel_id,
                turn_index=turn.index,
                error=turn.error,
                start_position=turn.start_position,
                sample_count=turn.end_position - turn.start_position,
            )
            self._send(failed)
        else:
            return False
        return True

    def _report_progress(self) -> None:
        position = self._turns[0].start_position if self._turns else self._buffer_start
        if position != self._reported_position:
            self._reported_position = position
            self._send(messages.Progress(self._channel_id, position))

    def _pop_audio(self, end_position: int) -> bytearray:
        """Remove and return the buffered audio before `end_position`."""
        byte_count = (end_position - self._buffer_start) * SAMPLE_BYTES
        # Copy the remainder, which is usually much shorter than the popped audio.
        popped, self._buffer = self._buffer, self._buffer[byte_count:]
        del popped[byte_count:]
        self._buffer_start = end_position
        return popped

    def _discard_audio(self, end_position: int) -> None:
        del self._buffer[: (end_position - self._buffer_start) * SAMPLE_BYTES]
        self._buffer_start = end_position

    def _stop_turn_detection(self) -> None:
        if self._vad_stream:
            self._vad_stream.close()
        self._vad_stream = self._turn_detector = None

    def _close_streams(self) -> None:
        self._stop_turn_detection()
        self._inbox.clear()
        while self._turns:
            self._turns.pop().close()
        self._open_turn = None
