"""The encoder's fused operations in PyTorch. `kernels` has their Triton equivalents.

`layout` describes `chunk_table` and the ring buffers. In shapes, `frames` is batch * chunk_frames.

Subsampling is three 3x3 convolutions with stride 2. For a chunk at `position`, their inputs start
at the time indices 8 * position - 14, 4 * position - 6 and 2 * position - 2. Inputs at negative
indices precede the stream, and are replaced by zeros.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.conformer.layout import ChunkColumn
from models.layers.kernel_dispatch import dispatch_to_kernel


def _mask_before_stream_start(x: Tensor, start_time: Tensor) -> Tensor:
    """Zero `x` [batch, channels, time, bins] where `start_time` [batch] + time is negative."""
    time = start_time[:, None] + torch.arange(x.shape[2], device=x.device)
    return x.where(time[:, None, :, None] >= 0, 0.0)


def _apply_strided_conv(x: Tensor, start_time: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x = F.pad(_mask_before_stream_start(x, start_time), (2, 1))
    return F.conv2d(x, weight.T.reshape(-1, 1, 3, 3), bias, stride=2, groups=x.shape[1])


@dispatch_to_kernel
def subsample_mel(
    mel: Tensor,
    chunk_table: Tensor,
    stem_weight: Tensor,
    stem_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
) -> Tensor:
    """Apply the first convolution (the stem), ReLU, and the depthwise part of the second.

    [batch, 8 * chunk_frames + 7, bins] -> [batch, 2 * chunk_frames + 1, about bins / 4, channels].
    Both weights are [9, channels].
    """
    position = chunk_table[:, ChunkColumn.POSITION]
    x = mel[:, None].to(weight.dtype)
    x = _apply_strided_conv(x, 8 * position - 14, stem_weight, stem_bias).relu_()
    return _apply_strided_conv(x, 4 * position - 6, weight, bias).permute(0, 2, 3, 1)


@dispatch_to_kernel
def subsample_hidden(x: Tensor, chunk_table: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply ReLU and the depthwise part of the third convolution, with `weight` [9, channels].

    [batch, 2 * chunk_frames + 1, bins, channels] -> [batch, chunk_frames, bins // 2 + 1, channels]
    """
    start_time = 2 * chunk_table[:, ChunkColumn.POSITION] - 2
    x = x.relu().permute(0, 3, 1, 2)
    return _apply_strided_conv(x, start_time, weight, bias).permute(0, 2, 3, 1)


def _update_ring_buffer(
    x: Tensor, ring_buffer: Tensor, chunk_table: Tensor
) -> tuple[Tensor, Tensor]:
    """Store `x` [frames, features] in `ring_buffer` [slots, ring_size, features].

    Return the history [batch, ring_size, features] that ends with each chunk, newest frame first,
    and a mask [batch, ring_size] that is false for frames before the start of the stream.
    """
    chunk_frames, ring_size = len(x) // len(chunk_table), ring_buffer.shape[1]
    columns = chunk_table.long().T[:, :, None]
    slot, in_batch_frames = columns[ChunkColumn.SLOT], columns[ChunkColumn.IN_BATCH_FRAMES]
    age = torch.arange(ring_size, device=x.device)
    time = columns[ChunkColumn.POSITION] + chunk_frames - 1 - age
    newest_frame = torch.arange(chunk_frames - 1, len(x), chunk_frames, device=x.device)[:, None]
    history = ring_buffer[slot, time % ring_size]
    is_in_batch = age < in_batch_frames + chunk_frames
    history[is_in_batch] = x[(newest_frame - age)[is_in_batch]]
    history[time < 0] = 0.0
    target_slot = slot.where(in_batch_frames == 0, 0)  # later chunks write to the scratch slot
    ring_buffer[target_slot, time[:, :chunk_frames] % ring_size] = history[:, :chunk_frames]
    return history, time >= 0


@dispatch_to_kernel
def attend(
    qkv: Tensor,
    position_scores: Tensor,
    position_bias: Tensor,
    kv_cache: Tensor,
    chunk_table: Tensor,
) -> Tensor:
    """Apply relative-position attention: `qkv` [frames, 3 * width] -> [frames, width].

    `kv_cache` is a ring buffer [slots, ring_size, 2 * width]. The position term between a chunk's
    query i and the key `age` frames before the chunk's last frame is at distance index `age + i`
    of `position_scores` [heads, frames, distances] plus `position_bias` [heads, distances].
    """
    batch_size, head_count, width = len(chunk_table), len(position_bias), qkv.shape[1] // 3
    head_dim, ring_size = width // head_count, kv_cache.shape[1]
    history, is_valid = _update_ring_buffer(qkv[:, width:], kv_cache, chunk_table)
    keys, values = history.unflatten(2, (2, head_count, -1)).permute(2, 0, 3, 1, 4)
    queries = qkv[:, :width].reshape(batch_size, -1, head_count, head_dim).transpose(1, 2)
    scores = position_scores + position_bias[:, None]
    scores = scores.unflatten(1, (batch_size, -1)).transpose(0, 1)
    bias = scores.unfold(3, ring_size, 1).diagonal(0, 2, 3).mT * head_dim**-0.5
    bias = bias.masked_fill(~is_valid[:, None, None], -torch.inf)
    output = F.scaled_dot_product_attention(queries, keys, values, bias)
    return output.transpose(1, 2).reshape(-1, width)


@dispatch_to_kernel
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm_scale: Tensor,
    norm_shift: Tensor,
    conv_cache: Tensor,
    chunk_table: Tensor,
) -> Tensor:
    """Apply GLU, a causal depthwise convolution, LayerNorm and SiLU.

    [frames, 2 * width] -> [frames, width]. `weight` is [kernel_size, width], and `conv_cache` is a
    ring buffer [slots, kernel_size - 1 + chunk_frames, width] of GLU outputs.
    """
    history, _ = _update_ring_buffer(F.glu(x), conv_cache, chunk_table)
    y = (history.flip(1).unfold(1, len(weight), 1).mT * weight).sum(2).flatten(0, 1) + bias
    return F.silu(F.layer_norm(y, norm_scale.shape, norm_scale, norm_shift))
