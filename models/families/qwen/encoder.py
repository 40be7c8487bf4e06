"""Qwen3-ASR's audio encoder.

A batch row is one block, normally 1 s, of one clip. Clips of any lengths therefore share a batch
with little padding. A clip's blocks are consecutive rows.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models.autoregressive.ops import attend_to_cache
from models.autoregressive.rows import Column, StageRow
from models.batching.coroutine_batching import IntRows
from models.families.qwen.ops import apply_conv_stem
from models.features.mel import HOP_SAMPLES, STFT_WINDOW_SAMPLES, LogMel
from models.features.padding import extract_blocks, get_silence, reflect_pad
from models.layers.ops import gelu
from models.layers.transformer import EncoderLayer
from models.layers.weights import Weights
from models.types import SAMPLE_RATE

MIN_CLIP_SAMPLES = SAMPLE_RATE // 2  # a shorter clip is padded, and the padding counts as audio
SUBSAMPLING_FACTOR = 8  # mel frames per token
MIN_LOG_MEL = -10.0


class BlockRow(StageRow[Column]):
    kv_slot: Column  # of the block's first token
    block_index: Column  # within its clip
    clip_frames: Column  # mel frames
    clip_tokens: Column


class AudioEncoder:
    def __init__(self, weights: Weights, config: Any) -> None:
        tower, projector = weights / "audio_tower", weights / "multi_modal_projector"
        self._block_frames = 2 * config.n_window
        self._block_tokens = math.ceil(self._block_frames / SUBSAMPLING_FACTOR)
        self._block_samples = self._block_frames * HOP_SAMPLES
        # A row also has space for the STFT margins, and for a clip that ends within a frame.
        self.row_samples = self._block_samples + STFT_WINDOW_SAMPLES + HOP_SAMPLES
        self._attention_window_blocks = config.n_window_infer // self._block_frames

        self._log_mel = LogMel(weights.memory, config.num_mel_bins)
        stem_weight = tower["conv2d1.weight"].permute(3, 2, 0, 1).flatten(2).flatten(0, 1)
        self._stem_weight = tower.load_tensor(stem_weight)
        self._stem_bias = tower.load_tensor("conv2d1.bias")
        self._convolutions = [_load_convolution(tower / name) for name in ("conv2d2", "conv2d3")]
        # The checkpoint flattens [channels, bins], and the activations here are [bins, channels].
        conv_out = tower["conv_out.weight"].unflatten(1, (config.downsample_hidden_size, -1))
        self._conv_out = tower.create_linear(conv_out.mT.flatten(1))
        self._position_embedding = tower.load_tensor(
            _make_sinusoids(self._block_tokens, config.d_model)
        )
        self._layers = [
            EncoderLayer(tower / "layers" / index, config.encoder_attention_heads)
            for index in range(config.encoder_layers)
        ]
        self._norm = tower.load_layer_norm("ln_post")
        self._projector_input = projector.load_linear("linear_1")
        self._projector_output = projector.load_linear("linear_2")

    def count_tokens(self, sample_count: int) -> int:
        """Return the number of audio tokens for a clip of `sample_count` samples."""
        frame_count = max(sample_count, MIN_CLIP_SAMPLES) // HOP_SAMPLES
        full_blocks, remaining_frames = divmod(frame_count, self._block_frames)
        return full_blocks * self._block_tokens + math.ceil(remaining_frames / SUBSAMPLING_FACTOR)

    def build_inputs(
        self, samples: np.ndarray, first_slot: int
    ) -> tuple[IntRows, list[np.ndarray]]:
        """Return a clip's packed `BlockRow`s, and the arrays that together fill its PCM rows."""
        sample_count = max(MIN_CLIP_SAMPLES, len(samples))
        frame_count, token_count = sample_count // HOP_SAMPLES, self.count_tokens(sample_count)
        rows = [
            BlockRow(
                kv_slot=first_slot + index * self._block_tokens,
                block_index=index,
                clip_frames=frame_count,
                clip_tokens=token_count,
            ).pack()
            for index in range(math.ceil(frame_count / self._block_frames))
        ]
        padding = get_silence(len(rows) * self.row_samples - sample_count - STFT_WINDOW_SAMPLES)
        return rows, [*reflect_pad(samples, sample_count, STFT_WINDOW_SAMPLES // 2), padding]

    def __call__(self, pcm: Tensor, blocks: BlockRow[Tensor]) -> Tensor:
        """Encode `pcm` [blocks, row_samples] to [blocks, tokens per block, text hidden_size]."""
        row_index, block_index = torch.arange(len(pcm), device=pcm.device), blocks.block_index
        pcm = extract_blocks(
            pcm, block_index, self._block_samples + STFT_WINDOW_SAMPLES, self._block_samples
        )
        remaining_frames = blocks.clip_frames - block_index * self._block_frames
        x = self._subsample(self._compute_features(pcm, remaining_frames, row_index - block_index))

        # Each token attends to the tokens of its own window of blocks, up to the clip's end.
        index_in_window = block_index % self._attention_window_blocks
        window_offsets = (row_index - index_in_window) * self._block_tokens
        remaining_tokens = blocks.clip_tokens - (block_index - index_in_window) * self._block_tokens
        window_lengths = remaining_tokens.clamp(
            1, self._attention_window_blocks * self._block_tokens
        )

        def attend_in_window(qkv: Tensor) -> Tensor:
            kv = qkv.flatten(0, 1)[:, 1:].permute(1, 2, 0, 3)
            return attend_to_cache(
                qkv[:, :, 0], kv, window_offsets, window_lengths, is_causal=False
            )

        for layer in self._layers:
            layer.forward_inplace(x, attend_in_window)
        return self._projector_output(F.gelu(self._projector_input(self._norm(x))))

    def _compute_features(self, pcm: Tensor, remaining_frames: Tensor, clip_ids: Tensor) -> Tensor:
        """Return [blocks, frames, bins], normalised per clip, and zero after a clip's end."""
        mel = self._log_mel(pcm)
        frame_index = torch.arange(self._block_frames, device=pcm.device)
        is_audio = (frame_index < remaining_frames[:, None])[:, :, None]
        block_peaks = mel.where(is_audio, MIN_LOG_MEL).amax((1, 2))
        clip_peaks = block_peaks.where(clip_ids[:, None] == clip_ids, MIN_LOG_MEL).amax(1)
        return LogMel.normalize(mel, clip_peaks).where(is_audio, 0.0)

    def _subsample(self, mel: Tensor) -> Tensor:
        """Convert `mel` [blocks, frames, bins] to [blocks, tokens per block, width]."""
        x = apply_conv_stem(mel, self._stem_weight, self._stem_bias)  # the channels stay last
        for weight, bias in self._convolutions:
            x = F.conv2d(x.permute(0, 3, 1, 2), weight, stride=2, padding=1)
            x = gelu(x.permute(0, 2, 3, 1), bias)
        return self._conv_out(x.flatten(2)).add_(self._position_embedding)


def _load_convolution(weights: Weights) -> tuple[Tensor, Tensor]:
    """Return the weight, transposed for an input of [frames, bins], and the bias."""
    weight = weights.load_tensor("weight").mT.contiguous(memory_format=torch.channels_last)
    return weight, weights.load_tensor("bias")


def _make_sinusoids(position_count: int, width: int) -> Tensor:
    half_width = width // 2
    timescales = 10_000 ** (torch.arange(half_width) / (half_width - 1))
    angles = torch.arange(position_count)[:, None] / timescales
    return torch.cat([angles.sin(), angles.cos()], 1)
