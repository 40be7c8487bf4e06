"""Encodes a batch of whole clips, from PCM samples to frames. `packing` describes the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.conformer.blocks import (
    ConformerBlock,
    ConformerFeatures,
    ConvParameters,
    RelativeAttention,
    Subsampling,
    compute_position_encodings,
)
from models.conformer.config import ConformerConfig
from models.conformer.full_context import ops
from models.conformer.full_context.packing import (
    BLOCK_FRAMES,
    BLOCK_SAMPLES,
    MAX_CLIP_FRAMES,
    ClipBounds,
    PackedClips,
)
from models.features.mel import HOP_SAMPLES, STFT_WINDOW_SAMPLES
from models.layers.weights import Weights

FEATURE_STD_EPSILON = 1e-5
BATCH_NORM_EPSILON = 1e-5


class CenteredSubsampling(Subsampling):
    def __call__(self, mel: Tensor, clips: PackedClips) -> Tensor:
        """[8 * frames, mel bins], which is zero outside the clips -> [frames, width]"""
        x = _convolve_strided(mel[:, :, None].to(self._stem.weight.dtype), self._stem)
        for mel_stride, depthwise, pointwise in zip((2, 4), self._depthwise, self._pointwise):
            x.relu_().mul_(clips.make_mel_mask(mel_stride).view(-1, 1, 1))
            x = pointwise(_convolve_strided(x, depthwise))
        return self._projection(x.relu_().flatten(1))


def _convolve_strided(x: Tensor, conv: ConvParameters) -> Tensor:
    """Apply a 3x3 convolution with stride 2 to [time, bins, channels]."""
    filters = conv.weight.T.reshape(-1, 1, 3, 3).to(memory_format=torch.channels_last)
    y = F.conv2d(x[None].permute(0, 3, 1, 2), filters, conv.bias, 2, 1, groups=x.shape[2])
    return y[0].permute(1, 2, 0)


class FullAttention(RelativeAttention):
    def __init__(self, block_weights: Weights, position_encodings: Tensor) -> None:
        super().__init__(block_weights)
        self._positions = self.load_positions(block_weights, position_encodings)

    def forward_inplace(self, x: Tensor, bounds: ClipBounds) -> None:
        qkv, positions = self._qkv_projection(self._residual.apply_norm(x)), self._positions
        hidden = ops.attend(qkv, positions.keys, positions.bias, bounds.start, bounds.stop)
        self._residual.add_residual(x, hidden)


class CenteredConvolution:
    """The Conformer's convolution module, with its batch norm folded into the depthwise weights."""

    def __init__(self, block_weights: Weights) -> None:
        weights, norm = block_weights / "conv", block_weights / "conv.norm"
        self._residual = block_weights.load_residual("norm_conv", "conv.pointwise_conv2")
        self._glu_projection = weights.load_linear("pointwise_conv1")
        scale = norm["weight"] * (norm["running_var"] + BATCH_NORM_EPSILON).rsqrt()
        bias = (weights.get_bias("depthwise_conv") - norm["running_mean"]) * scale + norm["bias"]
        self._weight = weights.load_tensor(weights["depthwise_conv.weight"].flatten(1).T * scale)
        self._bias = weights.load_tensor(bias)

    def forward_inplace(self, x: Tensor, bounds: ClipBounds) -> None:
        projected = self._glu_projection(self._residual.apply_norm(x))
        hidden = ops.convolve(projected, self._weight, self._bias, bounds.start, bounds.stop)
        self._residual.add_residual(x, hidden)


class FullContextEncoder:
    def __init__(self, weights: Weights, config: ConformerConfig) -> None:
        self._features = ConformerFeatures(weights.memory, config)
        self._subsampling = CenteredSubsampling(weights / "subsampling", config.scales_input)
        # The query's frame minus the key's, in the order that `ops.attend` indexes them.
        distances = torch.arange(MAX_CLIP_FRAMES, -MAX_CLIP_FRAMES, -1)
        encodings = compute_position_encodings(distances, weights)
        layers = [weights / "layers" / index for index in range(config.encoder_layer_count)]
        self._blocks = [
            ConformerBlock(layer, FullAttention(layer, encodings), CenteredConvolution(layer))
            for layer in layers
        ]

    def __call__(self, pcm: Tensor, clips: PackedClips) -> Tensor:
        """Encode int16 `pcm` [rows, BLOCK_SAMPLES] to [rows, BLOCK_FRAMES, width]."""
        mel = _normalize_per_clip(self._compute_log_mel(pcm, clips), clips)
        x, bounds = self._subsampling(mel.flatten(0, 1), clips), clips.make_bounds()
        for block in self._blocks:
            x = block(x, bounds)
        return x.unflatten(0, (-1, BLOCK_FRAMES))

    def _compute_log_mel(self, pcm: Tensor, clips: PackedClips) -> Tensor:
        """Return [rows, mel frames, bins], with frame t centred on sample t * HOP_SAMPLES."""
        is_audio = clips.make_mask(clips.sample_count, BLOCK_SAMPLES).view(1, -1)
        audio = self._features.apply_preemphasis(F.pad(pcm.view(1, -1) * is_audio, (1, 0)))
        margin = STFT_WINDOW_SAMPLES // 2
        padded = F.pad(audio * is_audio, (margin, margin - HOP_SAMPLES))
        return self._features.compute_log_mel(padded)[0].unflatten(0, (len(pcm), -1))


def _normalize_per_clip(mel: Tensor, clips: PackedClips) -> Tensor:
    """Give each bin zero mean and unit variance over each clip, and zero the padding frames."""
    is_audio, first_row = clips.make_mel_mask(1)[:, :, None], clips.first_row
    is_same_clip = (first_row[:, None] == first_row).float()
    frame_count = clips.get_lengths(1).clamp(min=2)[:, None]
    mean = is_same_clip @ (mel * is_audio).sum(1) / frame_count
    centered = (mel - mean[:, None]) * is_audio
    variance = is_same_clip @ centered.square().sum(1) / (frame_count - 1)
    return centered / (variance.sqrt()[:, None] + FEATURE_STD_EPSILON)
