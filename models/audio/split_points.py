"""Split points for audio that is longer than a model's window."""

import numpy as np

from models.types import MAX_WINDOW_SAMPLES, SAMPLE_RATE

POWER_FRAME_SAMPLES = SAMPLE_RATE // 100
RELATIVE_POWER_FLOOR = 1e-7  # of the peak frame power; frames below it score about the same
SMOOTHING_WIDTHS_FRAMES = (5, 15, 45)  # from a gap between words to a pause between sentences


def get_window_length(samples: np.ndarray, max_samples: int = MAX_WINDOW_SAMPLES) -> int:
    """Return the length of the next window: all of `samples` if they fit, else up to a pause."""
    if len(samples) <= max_samples:
        return len(samples)
    return find_split_point(samples, max_samples)


def find_split_point(samples: np.ndarray, max_samples: int = MAX_WINDOW_SAMPLES) -> int:
    """Return the index at the middle of the best pause in the second half of a window.

    The window is `samples[:max_samples]`. `samples` is [at least max_samples], on any scale.
    """
    end_frame = max_samples // POWER_FRAME_SAMPLES
    start_frame = end_frame // 2
    search_range = samples[start_frame * POWER_FRAME_SAMPLES : end_frame * POWER_FRAME_SAMPLES]
    frames = search_range.reshape(-1, POWER_FRAME_SAMPLES).astype(np.float32)
    frames -= frames.mean(1, keepdims=True)
    power = np.einsum("ij,ij->i", frames, frames).astype(float)
    power += RELATIVE_POWER_FLOOR * power.max() or 1.0
    # Summing over several widths ranks a long pause above a stop consonant, and the middle of a
    # pause above its edges.
    log_power = sum(np.log(_smooth_power(power, width)) for width in SMOOTHING_WIDTHS_FRAMES)
    last_minimum_index = len(power) - 1 - int(np.argmin(np.asarray(log_power)[::-1]))
    return (start_frame + last_minimum_index) * POWER_FRAME_SAMPLES + POWER_FRAME_SAMPLES // 2


def find_part_boundaries(samples: np.ndarray, part_count: int) -> list[int]:
    """Return 0, the pauses that split `samples` into parts of similar length, and the length."""
    boundaries = [0]
    for remaining_parts in range(part_count, 1, -1):
        rest = samples[boundaries[-1] :]
        max_samples = len(rest) * 4 // (3 * remaining_parts)  # centres the search on an even split
        boundaries.append(boundaries[-1] + find_split_point(rest, max_samples))
    return [*boundaries, len(samples)]


def _smooth_power(power: np.ndarray, width_frames: int) -> np.ndarray:
    """Return the moving average, padded with the mean so that the ends do not score as pauses."""
    padded = np.pad(power, width_frames // 2, constant_values=power.mean())
    return np.convolve(padded, np.full(width_frames, 1 / width_frames), "valid")
