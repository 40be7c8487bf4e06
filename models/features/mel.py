"""Mel spectrograms, in fp32 regardless of the model's precision."""

import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from cuda_cache.memory import MemoryScope
from models.audio.gain import FULL_SCALE
from models.types import SAMPLE_RATE

HOP_SAMPLES = 160
STFT_WINDOW_SAMPLES = 400
LOG_MEL_DYNAMIC_RANGE = 8  # in log10 of power: 80 dB


class MelPower:
    """The power in each mel bin.

    The STFT is a matrix multiplication, because cuFFT would keep a plan and a workspace for each
    batch size, outside the memory budget.
    """

    def __init__(self, memory: MemoryScope, bin_count: int, fft_size: int, periodic: bool) -> None:
        window = torch.hann_window(STFT_WINDOW_SAMPLES, periodic=periodic, dtype=torch.float64)
        basis = torch.fft.rfft(torch.diag(window), fft_size)
        filters = mel_filter_bank(
            num_frequency_bins=fft_size // 2 + 1,
            num_mel_filters=bin_count,
            min_frequency=0.0,
            max_frequency=SAMPLE_RATE / 2,
            sampling_rate=SAMPLE_RATE,
            norm="slaney",
            mel_scale="slaney",
        )
        self._basis = memory.load_weight(torch.cat([basis.real, basis.imag], 1), torch.float32)
        # Repeating the filters sums the squares of the real and imaginary parts.
        self._filters = memory.load_weight(torch.from_numpy(filters).repeat(2, 1), torch.float32)

    def __call__(self, audio: Tensor) -> Tensor:
        """[batch, samples] -> [batch, frames, bins], with a frame for each complete window."""
        frames = audio.unfold(1, STFT_WINDOW_SAMPLES, HOP_SAMPLES).contiguous()
        return (frames @ self._basis).square_() @ self._filters


class LogMel:
    """The input features of Whisper and Qwen3-ASR."""

    def __init__(self, memory: MemoryScope, bin_count: int) -> None:
        self._mel_power = MelPower(memory, bin_count, STFT_WINDOW_SAMPLES, periodic=True)

    def __call__(self, pcm: Tensor) -> Tensor:
        """int16 [batch, samples], padded by half a window at each end -> [batch, frames, bins]"""
        return self._mel_power(pcm[:, :-1] / FULL_SCALE).clamp_(min=1e-10).log10_()

    @staticmethod
    def normalize(mel: Tensor, clip_max: Tensor) -> Tensor:
        """Clamp and rescale `mel`. `clip_max` [batch] is the maximum of each row's whole clip."""
        return (mel.maximum(clip_max[:, None, None] - LOG_MEL_DYNAMIC_RANGE) + 4) / 4
