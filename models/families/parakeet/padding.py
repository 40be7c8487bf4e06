"""Silence around a very short clip, without which Parakeet often misrecognises a lone word."""

from models.types import SAMPLE_RATE

MAX_PADDED_CLIP_SAMPLES = SAMPLE_RATE * 3 // 2
LEADING_SAMPLES = SAMPLE_RATE * 32 // 100  # a whole number of encoder frames
TRAILING_SAMPLES = SAMPLE_RATE // 2


def get_silence_padding(sample_count: int) -> tuple[int, int]:
    """Return the number of zeros to add before and after a clip of `sample_count` samples."""
    if sample_count > MAX_PADDED_CLIP_SAMPLES:
        return 0, 0
    return LEADING_SAMPLES, TRAILING_SAMPLES
