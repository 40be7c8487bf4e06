"""Drives the re-decoding stream with a fake recognizer that has no decoder and no tensors."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuda_cache.arena import CapacityRequest
from cuda_cache.device import Device
from cuda_cache.memory import MemoryManager
from models.batching.coroutine_batching import TaskAwaitable
from models.batching.traffic_class import TrafficClass
from models.config import DEVICE_PROFILES
from models.context import ModelContext
from models.redecoding.interface import Hypothesis
from models.redecoding.redecoder import Redecoder
from models.redecoding.timestamps import VAD_WINDOW_SECONDS
from models.redecoding.turn_context import CONTEXT_SAMPLES, MAX_SHORT_TURN_SAMPLES
from models.types import MAX_WINDOW_SAMPLES, SAMPLE_RATE, DecodeOptions, Transcript, Word
from tests.support.model_harness import RecordingListener

WORD_INTERVAL_SAMPLES = SAMPLE_RATE // 2
AUDIO = np.random.default_rng(0).integers(1, 20_000, 100 * SAMPLE_RATE, np.int16)
AUDIO_BYTES = AUDIO.tobytes()


def get_expected_text(sample_count):
    return " ".join(f"w{start}" for start in range(0, sample_count, WORD_INTERVAL_SAMPLES))


@dataclass(frozen=True, kw_only=True)
class RecordedPass:
    start: int  # in `AUDIO`
    stop: int
    is_final: bool
    is_reliable: bool


class FakeVad:
    async def find_speech(self, samples):
        duration_seconds = len(samples) / SAMPLE_RATE if samples.any() else 0
        return np.arange(0, duration_seconds, VAD_WINDOW_SECONDS)


class FakeRecognizer:
    """Outputs the word `wN` for each sample index N of `AUDIO` that starts a word interval.

    It ignores drafts. Each pass waits in `suspended_tasks`, as it would for a stage.
    """

    def __init__(self, max_reliable_samples, may_skip_speech):
        self.may_skip_speech = may_skip_speech
        self.max_reliable_samples = max_reliable_samples
        self.suspended_tasks = deque()
        self.passes = []

    async def recognize_window(self, samples, options, draft):
        await TaskAwaitable(self.suspended_tasks.append)
        start = AUDIO_BYTES.index(samples.tobytes()) // AUDIO.itemsize
        stop = start + len(samples)
        is_reliable = len(samples) <= self.max_reliable_samples
        is_final = options.word_timestamps  # a partial decode never requests them
        self.passes.append(
            RecordedPass(start=start, stop=stop, is_final=is_final, is_reliable=is_reliable)
        )
        indices = range(start + -start % WORD_INTERVAL_SAMPLES, stop, WORD_INTERVAL_SAMPLES)
        times = [(index - start) / SAMPLE_RATE for index in indices]
        words = [Word(f" w{index}", time, time, []) for index, time in zip(indices, times)]
        return Hypothesis(
            transcript=Transcript(words=words), tokens=list(indices), is_reliable=is_reliable
        )


class StreamHarness:
    def __init__(self, is_live, max_reliable_samples=MAX_WINDOW_SAMPLES, may_skip_speech=False):
        context = ModelContext(
            memory=MemoryManager(Device()).create_scope("fake"),
            profile=DEVICE_PROFILES["cpu"],
            stream_capacity=CapacityRequest(1),
        )
        self.recognizer = FakeRecognizer(max_reliable_samples, may_skip_speech)
        redecoder = Redecoder(
            self.recognizer,
            context=context,
            vad=FakeVad(),
            decode_fallback=True,
        )
        self.queue = redecoder.partial_decode_queue
        self.queue.pool.resize(1)
        self.listener = RecordingListener()
        options = DecodeOptions(word_timestamps=True)
        self.stream = redecoder.open_stream(options, self.listener, is_live)

    def run_passes(self, max_passes=1000):
        for _ in range(max_passes):
            while self.queue.waiting[TrafficClass.LIVE] and self.queue.try_grant(
                self.queue.waiting[TrafficClass.LIVE][0]
            ):
                self.queue.waiting[TrafficClass.LIVE].popleft()
            if not self.recognizer.suspended_tasks:
                return
            self.recognizer.suspended_tasks.popleft().resume()

    def finish_stream(self, samples):
        self.stream.feed(samples.tobytes(), is_last=True)
        self.run_passes()
        assert self.listener.error is None
        assert self.queue.pool.rows_in_use == 0
        return self.listener.final


# The size of each frame in units of 10 ms, and the number of passes that finish after it.
frame_schedules = st.lists(
    st.tuples(st.integers(1, 500), st.integers(0, 2)), min_size=10, max_size=20
)


@settings(max_examples=50)
@given(frame_schedules, st.booleans(), st.sampled_from([MAX_WINDOW_SAMPLES, 14 * SAMPLE_RATE]))
def test_stream_finalizes_each_sample_once_and_emits_only_prefixes_of_final_text(
    schedule, is_live, max_reliable_samples
):
    harness, sample_count = StreamHarness(is_live, max_reliable_samples), 0
    for frame_centiseconds, pass_count in schedule:
        frame = AUDIO[sample_count:][: frame_centiseconds * SAMPLE_RATE // 100]
        harness.stream.feed(frame.tobytes())
        harness.run_passes(pass_count)
        sample_count += len(frame)
    early_text = "".join(harness.listener.deltas)
    final = harness.finish_stream(AUDIO[:0])

    assert final.text == get_expected_text(sample_count)
    assert final.text.startswith(early_text)
    assert "".join(harness.listener.deltas) == (final.text if is_live else "")
    expected_times = np.arange(0, sample_count, WORD_INTERVAL_SAMPLES) / SAMPLE_RATE
    assert [word.start for word in final.words] == pytest.approx(expected_times)
    passes = harness.recognizer.passes
    assert max(window.stop - window.start for window in passes) <= MAX_WINDOW_SAMPLES
    accepted = [window for window in passes if window.is_final and window.is_reliable]
    starts, stops = [window.start for window in accepted], [window.stop for window in accepted]
    assert [*starts, sample_count] == [0, *stops]


def test_live_stream_confirms_words_within_three_seconds_across_windows():
    harness = StreamHarness(is_live=True)
    for index, second in enumerate(AUDIO[: 70 * SAMPLE_RATE].reshape(70, -1)):
        harness.stream.feed(second.tobytes())
        harness.run_passes()
        emitted_words = len("".join(harness.listener.deltas).split())
        lag_samples = (index + 1) * SAMPLE_RATE - emitted_words * WORD_INTERVAL_SAMPLES
        assert lag_samples <= 3 * SAMPLE_RATE
    assert harness.finish_stream(AUDIO[:0]).text == get_expected_text(70 * SAMPLE_RATE)


def test_stream_without_speech_never_calls_recognizer():
    harness = StreamHarness(is_live=False)
    assert harness.finish_stream(np.zeros(40 * SAMPLE_RATE, np.int16)).text == ""
    assert harness.recognizer.passes == []


def test_closing_stream_cancels_partial_decode_and_frees_its_row():
    harness = StreamHarness(is_live=True)
    harness.stream.feed(AUDIO[:SAMPLE_RATE].tobytes())
    assert harness.queue.try_grant(harness.queue.waiting[TrafficClass.LIVE].popleft())
    assert harness.queue.pool.rows_in_use == 1
    harness.stream.close()
    harness.run_passes()
    assert harness.queue.pool.rows_in_use == 0
    assert harness.recognizer.passes == []


@pytest.mark.parametrize(
    ("turn_samples", "uses_context"), [(MAX_SHORT_TURN_SAMPLES, True), (7 * SAMPLE_RATE, False)]
)
def test_only_short_turn_is_decoded_after_previous_turn_and_keeps_only_its_words(
    turn_samples, uses_context
):
    start = 10 * SAMPLE_RATE + WORD_INTERVAL_SAMPLES // 2
    previous, harness = (StreamHarness(is_live=True, may_skip_speech=True) for _ in range(2))
    previous_text = previous.finish_stream(AUDIO[:start]).text
    harness.stream.preceding_samples = previous.stream.trailing_samples
    final = harness.finish_stream(AUDIO[start : start + turn_samples])
    assert f"{previous_text} {final.text}" == get_expected_text(start + turn_samples)
    assert final.words[0].start == pytest.approx(WORD_INTERVAL_SAMPLES / 2 / SAMPLE_RATE)
    [recorded_pass] = harness.recognizer.passes
    assert recorded_pass.start == start - uses_context * CONTEXT_SAMPLES


def test_turn_without_words_after_its_context_is_decoded_alone():
    harness, start = StreamHarness(is_live=True), SAMPLE_RATE + 1
    harness.stream.preceding_samples = AUDIO[:start]
    assert harness.finish_stream(AUDIO[start : start + WORD_INTERVAL_SAMPLES // 2]).text == ""
    assert [recorded_pass.start for recorded_pass in harness.recognizer.passes] == [0, start]
