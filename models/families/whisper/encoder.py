"""Whisper's audio encoder."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models.features.mel import LogMel
from models.layers.linear import Linear
from models.layers.ops import gelu
from models.layers.transformer import EncoderLayer, attend_bidirectional
from models.layers.weights import Weights
from models.types import MAX_WINDOW_SAMPLES

WINDOW_FRAMES = 1500  # encoder frames in a 30 s window
ENCODER_FRAME_SAMPLES = MAX_WINDOW_SAMPLES // WINDOW_FRAMES
UNGROUPED_PADDING_FRAMES = 50
PADDING_GROUP_FRAMES = 8


def make_frame_groups(audio_frames: int) -> Tensor:
    """Partition a window's frames into groups that share one encoder frame, and return the sizes.

    The first `audio_frames` and a margin stay ungrouped. Padding frames differ only in position,
    so one can represent several. Removing the padding instead makes Whisper repeat itself.
    """
    groupable_frames = max(0, WINDOW_FRAMES - audio_frames - UNGROUPED_PADDING_FRAMES)
    group_count = groupable_frames // PADDING_GROUP_FRAMES
    ungrouped_frames = WINDOW_FRAMES - group_count * PADDING_GROUP_FRAMES
    return torch.tensor([1] * ungrouped_frames + [PADDING_GROUP_FRAMES] * group_count)


class AudioEncoder:
    def __init__(self, weights: Weights, config: Any) -> None:
        self._log_mel = LogMel(weights.memory, config.num_mel_bins)
        self._conv1 = _load_conv_as_linear(weights / "conv1")
        self._conv2 = _load_conv_as_linear(weights / "conv2")
        self._position_embedding = weights.load_tensor("embed_positions.weight")
        self._layers = [
            EncoderLayer(weights / "layers" / index, config.encoder_attention_heads)
            for index in range(config.encoder_layers)
        ]
        self._norm = weights.load_layer_norm("layer_norm")

    def __call__(self, pcm: Tensor, group_sizes: Tensor | None) -> Tensor:
        """Encode `pcm` [batch, a window with its STFT margins] to [batch, frames, width].

        With `group_sizes`, the output has only the middle frame of each group. An attention bias
        gives that frame the weight of its whole group.
        """
        mel = self._log_mel(pcm)
        x = LogMel.normalize(mel, mel.amax((1, 2))).to(self._position_embedding.dtype)
        x = _apply_conv_gelu(x, self._conv1, stride=1)
        x = _apply_conv_gelu(x, self._conv2, stride=2)
        x += self._position_embedding
        attention_bias = None
        if group_sizes is not None:
            x = x[:, group_sizes.cumsum(0) - (group_sizes + 1) // 2]
            attention_bias = group_sizes.log().to(x)[None]
        for layer in self._layers:
            layer.forward_inplace(x, partial(attend_bidirectional, bias=attention_bias))
        return self._norm(x)


def _load_conv_as_linear(weights: Weights) -> Linear:
    return weights.create_linear(weights["weight"].mT.flatten(1), weights["bias"])


def _apply_conv_gelu(x: Tensor, conv: Linear, stride: int) -> Tensor:
    """Convolve `x` [batch, frames, channels] over 3 frames. A matmul keeps the channels last."""
    x = conv(F.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride).mT.flatten(2).contiguous())
    return gelu(x, None)
