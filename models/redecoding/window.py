"""The audio of one pass, together with the VAD's output for it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from models.audio.gain import normalize_gain
from models.auxiliary.vad import MIN_SPEECH_WINDOWS
from models.redecoding.timestamps import (
    MIN_PAUSE_SECONDS,
    VAD_WINDOW_SECONDS,
    Segments,
    find_segments,
)
from models.types import MAX_WINDOW_SAMPLES, SAMPLE_RATE

TRAILING_SILENCE_SAMPLES = SAMPLE_RATE // 2


@dataclass(frozen=True, kw_only=True)
class Window:
    samples: np.ndarray  # int16, after gain normalisation
    speech_times: np.ndarray  # as in `timestamps`; empty if the VAD did not run

    @property
    def duration_seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @property
    def speech_seconds(self) -> float:
        return len(self.speech_times) * VAD_WINDOW_SECONDS

    @property
    def has_speech(self) -> bool:
        return len(self.speech_times) >= MIN_SPEECH_WINDOWS

    @property
    def ends_in_speech(self) -> bool:
        return self.duration_seconds - self.speech_times[-1] < MIN_PAUSE_SECONDS

    @cached_property
    def segments(self) -> Segments:
        return find_segments(self.speech_times)

    def append_silence(self) -> "Window":
        """Return this window with up to `TRAILING_SILENCE_SAMPLES` of zeros after it."""
        samples = np.pad(self.samples, (0, TRAILING_SILENCE_SAMPLES))[:MAX_WINDOW_SAMPLES]
        return Window(samples=samples, speech_times=self.speech_times)

    def slice_samples(self, start: int, stop: int) -> "Window":
        """Return the window of `samples[start:stop]`, with a gain of its own."""
        start_seconds = start / SAMPLE_RATE
        start_index, stop_index = self.speech_times.searchsorted(
            [start_seconds, stop / SAMPLE_RATE]
        )
        return Window(
            samples=normalize_gain(self.samples[start:stop]),
            speech_times=self.speech_times[start_index:stop_index] - start_seconds,
        )
