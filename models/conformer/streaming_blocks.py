"""The modules of a cache-aware FastConformer. `layout` describes `chunk_table` and the caches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from models.conformer import ops
from models.conformer.blocks import RelativeAttention, Subsampling, load_conv
from models.layers.weights import Weights


@dataclass(frozen=True, kw_only=True)
class LayerState:
    """One layer's ring buffers, which a step updates, and the batch's chunks."""

    kv_cache: Tensor
    conv_cache: Tensor
    chunk_table: Tensor


class CausalSubsampling(Subsampling):
    def __call__(self, mel: Tensor, chunk_table: Tensor) -> Tensor:
        """[batch, 8 * chunk_frames + 7, mel bins] -> [frames, width]"""
        stem, (second, third) = self._stem, self._depthwise
        x = ops.subsample_mel(mel, chunk_table, stem.weight, stem.bias, second.weight, second.bias)
        x = self._pointwise[0](x)
        x = self._pointwise[1](ops.subsample_hidden(x, chunk_table, third.weight, third.bias))
        return self._projection(x.relu_().flatten(2).flatten(0, 1))


class ChunkedAttention(RelativeAttention):
    """`position_encodings` has a table for each chunk size."""

    def __init__(self, block_weights: Weights, position_encodings: dict[int, Tensor]) -> None:
        super().__init__(block_weights)
        self._positions = {
            chunk_frames: self.load_positions(block_weights, encodings)
            for chunk_frames, encodings in position_encodings.items()
        }

    def forward_inplace(self, x: Tensor, state: LayerState) -> None:
        positions = self._positions[len(x) // len(state.chunk_table)]
        qkv = self._qkv_projection(self._residual.apply_norm(x))
        queries = qkv[:, : x.shape[1]].unflatten(1, positions.keys.shape[:2]).transpose(0, 1)
        position_scores = torch.bmm(queries, positions.keys)
        hidden = ops.attend(qkv, position_scores, positions.bias, state.kv_cache, state.chunk_table)
        self._residual.add_residual(x, hidden)


class CausalConvolution:
    """The Conformer's convolution module, with no right context and with LayerNorm."""

    def __init__(self, block_weights: Weights) -> None:
        weights = block_weights / "conv"
        self._residual = block_weights.load_residual("norm_conv", "conv.pointwise_conv2")
        self._glu_projection = weights.load_linear("pointwise_conv1")
        self._depthwise = load_conv(weights, "depthwise_conv")
        self._norm = weights.load_layer_norm("norm")

    def forward_inplace(self, x: Tensor, state: LayerState) -> None:
        hidden = ops.convolve(
            self._glu_projection(self._residual.apply_norm(x)),
            weight=self._depthwise.weight,
            bias=self._depthwise.bias,
            norm_scale=self._norm.scale,
            norm_shift=self._norm.shift,
            conv_cache=state.conv_cache,
            chunk_table=state.chunk_table,
        )
        self._residual.add_residual(x, hidden)
