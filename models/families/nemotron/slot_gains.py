"""Amplifies the quiet streams of a batch, which `LevelGate` has identified."""

import numpy as np

from models.audio.gain import FULL_SCALE, MAX_GAIN, TARGET_PEAK, compute_peak

NO_GAIN_FRAME = np.iinfo(np.int64).max  # the `start_frame` of a stream that is not quiet


class SlotGains:
    """The running peak of each quiet stream in a pool of `slot_count` slots."""

    def __init__(self, slot_count: int) -> None:
        self._start_frames = np.full(slot_count, NO_GAIN_FRAME)
        self._peaks = np.zeros(slot_count, np.int64)

    def reset_slot(self, slot: int, start_frame: int, peak: int) -> None:
        """Amplify the chunks that end after `start_frame`, from an initial int16 `peak`."""
        self._start_frames[slot], self._peaks[slot] = start_frame, peak

    def amplify_windows(
        self, windows: np.ndarray, slots: np.ndarray, end_frames: np.ndarray
    ) -> np.ndarray:
        """Return int16 `windows` [chunks, samples] with the quiet streams' rows amplified.

        `slots` and `end_frames` are [chunks]. The chunks of a stream are adjacent and in order.
        """
        is_quiet = end_frames > self._start_frames[slots]
        if not is_quiet.any():
            return windows
        slots = slots[is_quiet]
        peaks = np.maximum(compute_peak(windows[is_quiet]), self._peaks[slots])
        # Each stream's offset exceeds all earlier peaks, so that the running maximum restarts.
        offsets = np.cumsum(np.diff(slots, prepend=-1) != 0) * FULL_SCALE
        peaks = np.maximum.accumulate(peaks + offsets) - offsets
        np.maximum.at(self._peaks, slots, peaks)
        # An integer gain is exact in int16. It falls gradually if the stream becomes louder.
        gains = np.ones(len(windows), np.int16)
        gains[is_quiet] = (TARGET_PEAK * FULL_SCALE // peaks.clip(min=1)).clip(1, MAX_GAIN)
        return windows * gains[:, None]
