"""A streaming polyphase resampler that does not buffer its output."""

import math
from functools import cache

import numpy as np

from models.types import SAMPLE_BYTES, SAMPLE_RATE

# A Kaiser-windowed sinc: flat up to 85% of the Nyquist frequency, with a 70 dB stopband.
SINC_ZERO_CROSSINGS = 24
CUTOFF_FRACTION = 0.94
KAISER_BETA = 7.0
MIN_OUTPUT_BLOCK_SAMPLES = 16  # a narrower matrix product is inefficient


class Resampler:
    """Resamples 16-bit mono PCM from `input_rate` Hz to SAMPLE_RATE.

    Each call returns all the output samples for the input so far; the filter delays the signal by
    up to 3 ms. soxr instead buffers up to 37 ms at 24 kHz and 115 ms at 8 kHz, and a model chunk
    that ends in that buffer must wait for the client's next frame, far longer than a step takes.
    """

    def __init__(self, input_rate: int) -> None:
        self._input_rate = input_rate
        self._filter_bank, self._input_block_samples = _build_filter_bank(input_rate)
        self._window_samples, self._output_block_samples = self._filter_bank.shape
        self._history_samples = self._window_samples - self._input_block_samples
        self._block_padding = bytes(self._input_block_samples * SAMPLE_BYTES)
        # The filter history, followed by the input of the incomplete block.
        self._buffered_pcm = bytes(self._history_samples * SAMPLE_BYTES)
        self._emitted_samples = 0  # outputs of the incomplete block that were already returned

    def resample(self, pcm: bytes) -> bytes:
        """Return the output for `pcm`, which holds whole samples. Frame sizes do not affect it."""
        pcm = self._buffered_pcm + pcm
        input_samples = len(pcm) // SAMPLE_BYTES - self._history_samples
        complete_blocks = input_samples // self._input_block_samples
        output_samples = -(-input_samples * SAMPLE_RATE // self._input_rate)  # rounded up
        # In fp32, the rounding would depend on the frame boundaries.
        audio = np.frombuffer(pcm + self._block_padding, np.int16).astype(float)
        windows = _view_windows(audio, self._window_samples, self._input_block_samples).copy()
        output = np.rint(windows @ self._filter_bank).ravel()
        output = output[self._emitted_samples : output_samples]
        self._buffered_pcm = pcm[complete_blocks * self._input_block_samples * SAMPLE_BYTES :]
        self._emitted_samples = output_samples - complete_blocks * self._output_block_samples
        return output.clip(-32768.0, 32767.0, output).astype(np.int16).tobytes()


@cache
def _build_filter_bank(input_rate: int) -> tuple[np.ndarray, int]:
    """Return the filter bank, [history + input block, output block], and the input block size."""
    phase_count = SAMPLE_RATE // math.gcd(input_rate, SAMPLE_RATE)
    output_block_samples = phase_count * math.ceil(MIN_OUTPUT_BLOCK_SAMPLES / phase_count)
    input_block_samples = output_block_samples * input_rate // SAMPLE_RATE
    bandwidth = min(1.0, SAMPLE_RATE / input_rate)  # as a fraction of the input's
    half_width = math.ceil(SINC_ZERO_CROSSINGS / bandwidth)
    # Positions and offsets are in input samples.
    input_positions = np.arange(-2 * half_width, input_block_samples)
    output_positions = np.arange(output_block_samples) * input_rate / SAMPLE_RATE
    offsets = input_positions[:, None] + half_width - output_positions
    window = np.i0(KAISER_BETA * np.sqrt(np.maximum(0, 1 - (offsets / half_width) ** 2)))
    taps = np.sinc(CUTOFF_FRACTION * bandwidth * offsets) * window * (abs(offsets) < half_width)
    return taps / taps.sum(0), input_block_samples


def _view_windows(samples: np.ndarray, window_samples: int, hop_samples: int) -> np.ndarray:
    """Return a [windows, window_samples] view. `sliding_window_view` is too slow per frame."""
    shape = (len(samples) - window_samples) // hop_samples + 1, window_samples
    strides = hop_samples * samples.itemsize, samples.itemsize
    return np.ndarray(shape, samples.dtype, samples, strides=strides)
