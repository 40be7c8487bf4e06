"""Gain for audio that is too quiet or far too loud. Audio at a normal level is not changed."""

from typing import Any

import numpy as np

FULL_SCALE = 32768
# Amplitudes, as fractions of full scale.
MAX_DC_OFFSET = 0.01
QUIET_PEAK = 0.03  # -30 dB
TARGET_PEAK = 0.3  # -10 dB
MAX_PEAK = 1.5  # lossy codecs overshoot slightly, but a float file may use any scale
MAX_GAIN = 10_000


def compute_quiet_gain(peak: Any, max_gain: float = MAX_GAIN) -> Any:
    """Return the gain that raises a `peak` below `QUIET_PEAK` to `TARGET_PEAK`, or else 1.

    `peak` is a NumPy value or a PyTorch tensor, and the result has the same type and shape.
    """
    is_quiet = peak < QUIET_PEAK
    return is_quiet * (TARGET_PEAK / peak.clip(min=TARGET_PEAK / max_gain)) + ~is_quiet


def compute_peak(samples: np.ndarray) -> np.ndarray:
    """Return the largest magnitude of int16 `samples` along the last axis, or 0 if it is empty."""
    return np.maximum(samples.max(-1, initial=0), -samples.min(-1, initial=0).astype(np.int32))


def convert_to_pcm16(audio: np.ndarray) -> np.ndarray:
    """Convert floats with a full scale of 1 to int16, correcting a DC offset and the level."""
    if abs(dc_offset := audio.mean()) > MAX_DC_OFFSET:
        audio = audio - dc_offset
    peak = max(audio.max(), -audio.min())
    gain = TARGET_PEAK / peak if peak > MAX_PEAK else compute_quiet_gain(peak)
    scaled = audio * np.float32(FULL_SCALE * gain)
    np.rint(scaled, out=scaled)
    return scaled.clip(-FULL_SCALE, FULL_SCALE - 1, out=scaled).astype(np.int16)


def normalize_gain(samples: np.ndarray) -> np.ndarray:
    """Amplify quiet int16 `samples`. Any others are returned without a copy."""
    peak = np.float32(compute_peak(samples) / FULL_SCALE)
    if compute_quiet_gain(peak) == 1:
        return samples
    return convert_to_pcm16(samples / np.float32(FULL_SCALE))
