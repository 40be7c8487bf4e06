"""Decides whether a live turn is quiet, before the model encodes its first speech.

Quiet speech has the level of the noise that precedes normal speech, so only the VAD can tell them
apart. A chunk is encoded once, so the audio is held until the level is known. The first sample at
a normal level ends that, and such a turn is never changed.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from models.audio.gain import FULL_SCALE, QUIET_PEAK, compute_peak
from models.auxiliary.silero import VAD_WINDOW_SAMPLES
from models.auxiliary.vad import MIN_SPEECH_WINDOWS, Vad, has_min_speech
from models.auxiliary.vad_gate import SpeechGate
from models.families.nemotron.stream import NemotronStream
from models.stream import StreamListener
from models.types import SAMPLE_BYTES, SAMPLE_RATE, DecodeOptions

LEVEL_SAMPLES = SAMPLE_RATE * 3 // 4  # speech is quiet if it stays below `QUIET_PEAK` for this long
ONSET_SAMPLES = 6 * VAD_WINDOW_SAMPLES  # how long a quiet word may last before the VAD detects it


class LevelGate(SpeechGate):
    """A `SpeechGate` that also enables the gain of its inner stream if the speech is quiet."""

    _inner: NemotronStream

    def __init__(
        self,
        vad: Vad,
        open_inner: Callable[[StreamListener], NemotronStream],
        options: DecodeOptions,
        listener: StreamListener,
    ) -> None:
        super().__init__(vad, open_inner, options, listener, is_live=True)
        self._is_level_known = False
        self._held_audio = bytearray()
        self._held_start = 0  # this and `_speech_start` are sample indices in the turn
        self._has_last_audio = False
        self._has_speech_start = False
        self._speech_start = 0  # until it is detected, the earliest that it can be
        self._held_probabilities: list[float] = []  # from `_speech_start` on

    @property
    def backlog_samples(self) -> int:
        return super().backlog_samples + len(self._held_audio) // SAMPLE_BYTES

    def feed(self, pcm: bytes | bytearray, is_last: bool = False) -> None:
        if self._is_level_known:
            super().feed(pcm, is_last)
            return
        self._held_audio += pcm
        self._has_last_audio = is_last
        is_vad_pending = self._vad_stream.feed(pcm)
        # During a silence, the level is measured once for each VAD step instead of each frame.
        if not (self._speech_start and is_vad_pending):
            self._measure_level()

    def on_vad_output(self, probabilities: list[float]) -> None:
        if self._is_level_known:
            super().on_vad_output(probabilities)
            return
        self._held_probabilities += probabilities
        if not self._has_speech_start:
            self._find_speech_start()
        self._measure_level()

    def _find_speech_start(self) -> None:
        probabilities = self._held_probabilities
        self._has_speech_start = has_min_speech(probabilities)
        end_index = len(probabilities)
        if self._has_speech_start:  # find the shortest prefix that has speech
            end_index = bisect_left(
                range(end_index), True, key=lambda end: has_min_speech(probabilities[:end])
            )
        window_count = max(0, end_index - MIN_SPEECH_WINDOWS)
        del probabilities[:window_count]
        self._speech_start += window_count * VAD_WINDOW_SAMPLES

    def _measure_level(self) -> None:
        """Release the audio that precedes speech, and all of it once the level is known."""
        if self._compute_held_peak() >= QUIET_PEAK * FULL_SCALE:
            self._release_all()
            return
        self._release_until(self._speech_start - ONSET_SAMPLES)
        held_end = self._held_start + len(self._held_audio) // SAMPLE_BYTES
        if not self._has_speech_start:
            if self._has_last_audio and not self._vad_stream.pending_window_count:
                self._release_all()
        elif self._has_last_audio or held_end >= self._speech_start + LEVEL_SAMPLES:
            self._inner.enable_gain(self._held_start, self._compute_held_peak())
            self._release_all()

    def _compute_held_peak(self) -> int:
        """Later audio is ignored, so that the result does not depend on the sizes of frames."""
        sample_count = self._speech_start + LEVEL_SAMPLES - self._held_start
        return int(compute_peak(np.frombuffer(self._held_audio, np.int16)[:sample_count]))

    def _release_until(self, sample_index: int) -> None:
        if (byte_count := (sample_index - self._held_start) * SAMPLE_BYTES) > 0:
            self._inner.feed(self._held_audio[:byte_count])
            del self._held_audio[:byte_count]
            self._held_start = sample_index

    def _release_all(self) -> None:
        self._is_level_known = True
        self._inner.feed(self._held_audio, self._has_last_audio)
        self._held_audio.clear()
        if self._held_probabilities:
            super().on_vad_output(self._held_probabilities)
