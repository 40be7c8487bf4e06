"""The PyTorch reference of Qwen3-ASR's fused operations. `kernels` has the Triton versions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.layers.kernel_dispatch import dispatch_to_kernel


@dispatch_to_kernel
def apply_conv_stem(mel: Tensor, conv_weight: Tensor, bias: Tensor) -> Tensor:
    """Apply a 3x3 convolution with stride 2, and GELU, to `mel` [blocks, frames, bins].

    `conv_weight` is [9, channels]. Returns [blocks, ceil(frames / 2), ceil(bins / 2), channels].
    """
    filters = conv_weight.T.reshape(-1, 1, 3, 3)
    x = F.conv2d(mel[:, None].to(conv_weight.dtype), filters, bias, stride=2, padding=1)
    return F.gelu(x).permute(0, 2, 3, 1)


@dispatch_to_kernel
def apply_rope_and_write_kv(
    qkv: Tensor,
    norm_scales: Tensor,
    rope_cos_sin: Tensor,
    kv_cache: Tensor,
    kv_slots: Tensor,
    epsilon: float,
) -> Tensor:
    """Apply RMS norm and RoPE to each query and key head, and write keys and values to the cache.

    `qkv` is [tokens, heads + 2 * kv_heads, head_dim], `norm_scales` [2, head_dim] for queries and
    keys, `rope_cos_sin` [tokens, 2, head_dim / 2], `kv_cache` [2, kv_heads, slots, head_dim] and
    `kv_slots` [tokens]. Returns the queries, [tokens, heads, head_dim].
    """
    kv_head_count = kv_cache.shape[1]
    head_count = qkv.shape[1] - 2 * kv_head_count
    queries, keys, values = qkv.split([head_count, kv_head_count, kv_head_count], 1)
    query_scale, key_scale = norm_scales
    cos, sin = rope_cos_sin[:, :1], rope_cos_sin[:, 1:]

    def apply_norm_and_rope(x: Tensor, scale: Tensor) -> Tensor:
        first, second = F.rms_norm(x, scale.shape, scale, epsilon).chunk(2, 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], 2).to(x.dtype)

    keys = apply_norm_and_rope(keys, key_scale)
    kv_cache[:, :, kv_slots] = torch.stack([keys, values]).transpose(1, 2)
    return apply_norm_and_rope(queries, query_scale)
