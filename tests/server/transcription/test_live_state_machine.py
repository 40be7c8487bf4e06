"""Every sample that a live session accepts reaches a final transcript, a clear or an error.

A real `LiveSession` talks to a real `EngineLiveSession`, with a fake model and a fake VAD. The
rules choose when each side runs. Every sample holds its position, so that a loss, a duplicate or a
reordering changes the audio that the model receives.
"""

import re
from collections import deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from models.auxiliary.silero import VAD_WINDOW_SAMPLES
from models.stream import Stream
from models.types import SAMPLE_BYTES, SAMPLE_RATE, Transcript
from server.audio.live import MIN_DECODE_MS
from server.engine.live_session import MIN_COMMIT_SAMPLES, EngineLiveSession
from server.ipc import messages
from server.ipc.errors import EngineUnavailableError
from server.transcription import live_events
from server.transcription.errors import IdleTimeoutError
from server.transcription.live_session import MAX_UNREPORTED_LATE_SAMPLES, EndReason
from server.transcription.spool import SPOOL_BLOCK_BYTES
from tests.server.transcription.fake_engine_client import MODEL_NAME
from tests.server.transcription.live_harness import SessionHarness, make_config

POSITION_MODULUS = 32749  # a prime; speech samples are positive, and silent ones are not
IDLE_TIMEOUT = SessionHarness.idle_timeout
MAX_DECODER_BUFFER_SAMPLES = MIN_DECODE_MS * SAMPLE_RATE // 1000
MAX_SPOOL_BYTES = 8 * SPOOL_BLOCK_BYTES
LOSS_PATTERN = re.compile(r"([\d.]+) s of received audio, starting at ([\d.]+) s")
ROUNDING_SAMPLES = SAMPLE_RATE // 100  # of the two figures in an error message


class FakeStream(Stream):
    backlog_samples = 0

    def __init__(self, *args):
        super().__init__(*args)
        self.pcm, self.has_ended = bytearray(), False

    def feed(self, pcm, is_last=False):
        self.pcm += pcm
        self.backlog_samples += len(pcm) // SAMPLE_BYTES
        self.has_ended = is_last


class FakeVadStream:
    def __init__(self, listener):
        self._listener, self._pcm = listener, bytearray()

    @property
    def pending_window_count(self):
        return len(self._pcm) // SAMPLE_BYTES // VAD_WINDOW_SAMPLES

    def feed(self, pcm):
        self._pcm += pcm
        return self.pending_window_count > 0

    def close(self):
        self._pcm.clear()

    def run_step(self):
        if byte_count := self.pending_window_count * VAD_WINDOW_SAMPLES * SAMPLE_BYTES:
            windows = np.frombuffer(self._pcm[:byte_count], np.int16)
            del self._pcm[:byte_count]
            is_speech = (windows.reshape(-1, VAD_WINDOW_SAMPLES) > 0).any(axis=1)
            self._listener.on_vad_output(is_speech.astype(float).tolist())


class LiveSessionMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.harness = SessionHarness(MAX_SPOOL_BYTES)
        self.session = self.harness.session
        self.harness.enter_context(
            mock.patch("server.engine.live_session.VadStream", self.open_vad)
        )
        self.harness.enter_context(mock.patch("models.batching.isolation.log.disabled", True))
        self.replies, self.stream, self.vad_stream = deque(), None, None
        loaded = SimpleNamespace(models={MODEL_NAME: self}, auxiliary=SimpleNamespace(vad=None))
        traffic = SimpleNamespace(sample_count=0)
        self.engine = EngineLiveSession(1, self.replies.append, loaded, traffic)
        self.samples = np.empty(0, np.int16)  # all that the client has sent
        self.is_required = np.empty(0, bool)  # for each sample: whether it needs a result
        self.delivered_samples = 0  # to the engine
        self.samples_before_finish = 0  # sent before a drain or an idle timeout was possible
        self.elapsed_seconds = 0
        self.has_vad = False
        self.manual_samples = 0  # sent without VAD since the last commit or clear
        self.committed_position = 0  # a clear must not affect the audio before it
        self.clear_ranges = deque()
        self.pending_turn_count = 0
        self.completed_pcm = deque()

    def open_stream(self, options, listener, is_live):
        self.stream = FakeStream(options, listener, is_live)
        return self.stream

    def open_vad(self, vad, listener):
        self.vad_stream = FakeVadStream(listener)
        return self.vad_stream

    def can_send(self):
        return not (self.harness.session_end or self.session.sender.is_full)

    # The client

    @precondition(can_send)
    @rule(
        sample_count=st.sampled_from([1, 70, 1000, 40_000, 400_000]),
        is_speech=st.booleans(),
        is_reading=st.booleans(),
    )
    def append_audio(self, sample_count, is_speech, is_reading):
        self.set_reading(is_reading)
        positions = np.arange(len(self.samples), len(self.samples) + sample_count)
        samples = (positions % POSITION_MODULUS + 1).astype(np.int16) * (1 if is_speech else -1)
        self.samples = np.append(self.samples, samples)
        is_detectable = is_speech and sample_count >= VAD_WINDOW_SAMPLES
        is_required = np.full(sample_count, is_detectable or not self.has_vad)
        self.manual_samples = 0 if self.has_vad else self.manual_samples + sample_count
        self.is_required = np.append(self.is_required, is_required)
        for audio_slice in self.session.split_audio(samples.tobytes()):
            self.session.append_audio(audio_slice)
        if not self.harness.draining.is_set() and self.elapsed_seconds < IDLE_TIMEOUT - 1:
            self.samples_before_finish = len(self.samples)

    @precondition(can_send)
    @rule()
    def commit(self):
        self.session.commit()
        if self.manual_samples >= MIN_COMMIT_SAMPLES:
            self.committed_position = len(self.samples)
        self.manual_samples = 0

    @precondition(can_send)
    @rule()
    def clear(self):
        self.session.clear()
        self.clear_ranges.append(slice(self.committed_position, len(self.samples)))
        self.manual_samples = 0

    @precondition(can_send)
    @rule(has_vad=st.booleans(), keywords=st.sampled_from([(), ("a" * 2000,), ("b" * 2000,)]))
    def configure(self, has_vad, keywords):
        self.has_vad = has_vad
        turn_detection = messages.TurnDetectionConfig() if has_vad else None
        self.session.configure(make_config(turn_detection=turn_detection, keywords=keywords))

    @rule(is_reading=st.booleans())
    def set_reading(self, is_reading):
        self.session.sender.set_paused(not is_reading)

    # The server

    @rule()
    def deliver_requests(self):
        for request in self.harness.client.requests:
            if isinstance(request, messages.Audio):
                self.engine.append_audio(request)
                self.delivered_samples += len(request.pcm) // SAMPLE_BYTES
            else:
                self.engine.handle_command(request)
        self.harness.client.requests.clear()

    @rule(is_failure=st.sampled_from([False, False, False, True]))
    def run_engine(self, is_failure=False):
        self.deliver_requests()
        if self.vad_stream:
            self.vad_stream.run_step()
        if (stream := self.stream) and not stream.lease.is_released:
            stream.backlog_samples = 0
            if is_failure:
                stream.fail(RuntimeError("injected"))
            elif stream.has_ended:
                self.completed_pcm.append(stream.pcm)
                stream.complete(Transcript())
        self.engine.grant_credits()

    @rule()
    def deliver_replies(self):
        while self.replies:
            self.harness.client.channel.handle_reply(self.replies.popleft())
        self.harness.advance_time()

    @rule(seconds=st.sampled_from([0.1, 1, 10, IDLE_TIMEOUT + 1]))
    def advance_time(self, seconds):
        self.elapsed_seconds += seconds
        self.harness.advance_time(seconds)

    @precondition(lambda self: len(self.samples) > SAMPLE_RATE)
    @rule(fault=st.sampled_from(["drain", "drain", "engine exit"]))
    def inject_fault(self, fault):
        if fault == "drain":
            self.harness.draining.set()
        else:
            self.harness.deliver_reply(messages.ChannelError, is_retryable=True)

    # Checks

    @invariant()
    def check_events(self):
        for event in self.harness.events:
            match event:
                case live_events.TurnCommitted():
                    self.pending_turn_count += 1
                case live_events.BufferCleared():
                    self.is_required[self.clear_ranges.popleft()] = False
                case live_events.TurnCompleted():
                    self.pending_turn_count -= 1
                    start = round(event.start_seconds * SAMPLE_RATE)
                    end = start + round(event.duration_seconds * SAMPLE_RATE)
                    assert self.completed_pcm.popleft() == self.samples[start:end].tobytes()
                    self.is_required[start:end] = False
                case live_events.TurnFailed():
                    self.pending_turn_count -= 1
                    self.record_loss(str(event.error))
        self.harness.events.clear()
        assert self.harness.quota.used_bytes <= MAX_SPOOL_BYTES

    def record_loss(self, message):
        count, start = (
            round(float(x) * SAMPLE_RATE) for x in LOSS_PATTERN.search(message).groups()
        )
        self.is_required[max(0, start - ROUNDING_SAMPLES) : start + count + ROUNDING_SAMPLES] = (
            False
        )

    def teardown(self):
        with self.harness:
            self.set_reading(True)
            self.harness.draining.set()
            while not self.harness.session_end:
                self.run_engine()
                self.deliver_replies()
                self.harness.advance_time(0.25)
            self.check_events()
            self.check_session_end(self.harness.session_end)
        assert self.harness.quota.used_bytes == 0

    def check_session_end(self, session_end):
        if session_end.reason is EndReason.FAILED:
            assert isinstance(session_end.error, EngineUnavailableError | IdleTimeoutError)
            if session_end.untranscribed_samples:
                self.record_loss(session_end.describe_untranscribed_audio())
            accepted_samples = len(self.samples) - MAX_DECODER_BUFFER_SAMPLES
        else:
            assert self.pending_turn_count == 0
            accepted_samples = self.delivered_samples
            late_samples = len(self.samples) - accepted_samples
            assert late_samples <= MAX_UNREPORTED_LATE_SAMPLES + MAX_DECODER_BUFFER_SAMPLES
            assert accepted_samples >= self.samples_before_finish
        assert not self.is_required[: max(0, accepted_samples)].any()


TestLiveSession = LiveSessionMachine.TestCase
TestLiveSession.settings = settings(max_examples=100, stateful_step_count=40)
