# mypy: disable-error-code="no-untyped-def"
"""Triton versions of the functions in `ops`, which documents their arguments."""

import triton
import triton.language as tl
from torch import Tensor

from models.layers.dependent_launch import USE_PDL, wait_for_prior_kernel
from models.layers.kernels import compute_exact_gelu

STEM_BLOCK_PIXELS = 64
STEM_BLOCK_CHANNELS = 128


@triton.jit(do_not_specialize=["pixel_count"])
def _conv_stem_kernel(
    mel_ptr, weight_ptr, bias_ptr, output_ptr, pixel_count,
    FRAMES: tl.constexpr, BINS: tl.constexpr, CHANNELS: tl.constexpr,
    PIXEL_BLOCK: tl.constexpr, CHANNEL_BLOCK: tl.constexpr,
):  # fmt: skip
    """An implicit GEMM. A pixel is one output (block, frame, bin). The 9 taps are padded to 16."""
    output_frames: tl.constexpr = (FRAMES + 1) // 2
    output_bins: tl.constexpr = (BINS + 1) // 2
    pixel = tl.program_id(0) * PIXEL_BLOCK + tl.arange(0, PIXEL_BLOCK)[:, None]
    channel = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[None, :]
    tap, weight_row = tl.arange(0, 16)[None, :], tl.arange(0, 16)[:, None]
    frame = pixel // output_bins % output_frames * 2 + tap // 3 - 1
    mel_bin = pixel % output_bins * 2 + tap % 3 - 1
    is_valid = (pixel < pixel_count) & (tap < 9) & (frame >= 0) & (frame < FRAMES)
    is_valid = is_valid & (mel_bin >= 0) & (mel_bin < BINS)
    block = pixel // (output_frames * output_bins)
    patches = tl.load(mel_ptr + (block * FRAMES + frame) * BINS + mel_bin, is_valid, 0.0)
    filters = tl.load(
        weight_ptr + weight_row * CHANNELS + channel, (weight_row < 9) & (channel < CHANNELS), 0.0
    )
    output = tl.dot(patches.to(filters.dtype), filters, input_precision="ieee")
    output += tl.load(bias_ptr + channel, channel < CHANNELS, 0.0)
    tl.store(
        output_ptr + pixel * CHANNELS + channel,
        compute_exact_gelu(output),
        (pixel < pixel_count) & (channel < CHANNELS),
    )


def apply_conv_stem(mel: Tensor, conv_weight: Tensor, bias: Tensor) -> Tensor:
    block_count, frame_count, bin_count = mel.shape
    channel_count = len(bias)
    output = bias.new_empty(
        block_count, (frame_count + 1) // 2, (bin_count + 1) // 2, channel_count
    )
    pixel_count = output.numel() // channel_count
    grid = (
        triton.cdiv(pixel_count, STEM_BLOCK_PIXELS),
        triton.cdiv(channel_count, STEM_BLOCK_CHANNELS),
    )
    _conv_stem_kernel[grid](
        mel,
        conv_weight,
        bias,
        output,
        pixel_count,
        FRAMES=frame_count,
        BINS=bin_count,
        CHANNELS=channel_count,
        PIXEL_BLOCK=STEM_BLOCK_PIXELS,
        CHANNEL_BLOCK=STEM_BLOCK_CHANNELS,
    )
    return output


@triton.jit
def _apply_norm_and_rope(
    input_ptr, output_ptrs, scale_ptr, rope_ptr, epsilon,
    HEADS, HEAD_BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """Process the heads of one token. `output_ptrs` [HEAD_BLOCK, 1] has the start of each head."""
    head, dim = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HEAD_DIM // 2)[None, :]
    is_head = head < HEADS
    first = tl.load(input_ptr + head * HEAD_DIM + dim, is_head, 0.0).to(tl.float32)
    second = tl.load(input_ptr + head * HEAD_DIM + HEAD_DIM // 2 + dim, is_head, 0.0).to(tl.float32)
    first_scale, second_scale = tl.load(scale_ptr + dim), tl.load(scale_ptr + HEAD_DIM // 2 + dim)
    cos, sin = tl.load(rope_ptr + dim), tl.load(rope_ptr + HEAD_DIM // 2 + dim)
    square_sum = tl.sum(first * first + second * second, 1, keep_dims=True)
    inverse_rms = tl.rsqrt(square_sum / HEAD_DIM + epsilon)
    first, second = first * inverse_rms * first_scale, second * inverse_rms * second_scale
    tl.store(output_ptrs + dim, first * cos - second * sin, is_head)
    tl.store(output_ptrs + HEAD_DIM // 2 + dim, second * cos + first * sin, is_head)


@triton.jit(do_not_specialize=["slot_count"])
def _rope_and_write_kv_kernel(
    qkv_ptr, scales_ptr, rope_ptr, kv_cache_ptr, kv_slots_ptr, output_ptr, slot_count, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, KV_HEAD_BLOCK: tl.constexpr,
):  # fmt: skip
    """One program per token."""
    wait_for_prior_kernel()
    token = tl.program_id(0)
    qkv_ptr += token * (HEADS + 2 * KV_HEADS) * HEAD_DIM
    rope_ptr += token * HEAD_DIM
    query_ptrs = output_ptr + (token * HEADS + tl.arange(0, HEAD_BLOCK)[:, None]) * HEAD_DIM
    _apply_norm_and_rope(
        qkv_ptr, query_ptrs, scales_ptr, rope_ptr, epsilon, HEADS, HEAD_BLOCK, HEAD_DIM
    )

    kv_head = tl.arange(0, KV_HEAD_BLOCK)[:, None].to(tl.int64)
    dim = tl.arange(0, HEAD_DIM)[None, :]
    slot = tl.load(kv_slots_ptr + token)
    key_ptrs = kv_cache_ptr + (kv_head * slot_count + slot) * HEAD_DIM
    _apply_norm_and_rope(
        qkv_ptr + HEADS * HEAD_DIM, key_ptrs, scales_ptr + HEAD_DIM, rope_ptr, epsilon,
        KV_HEADS, KV_HEAD_BLOCK, HEAD_DIM,
    )  # fmt: skip
    values = tl.load(qkv_ptr + (HEADS + KV_HEADS + kv_head) * HEAD_DIM + dim, kv_head < KV_HEADS)
    value_ptrs = kv_cache_ptr + ((KV_HEADS + kv_head) * slot_count + slot) * HEAD_DIM + dim
    tl.store(value_ptrs, values, kv_head < KV_HEADS)


def apply_rope_and_write_kv(
    qkv: Tensor,
    norm_scales: Tensor,
    rope_cos_sin: Tensor,
    kv_cache: Tensor,
    kv_slots: Tensor,
    epsilon: float,
) -> Tensor:
    _, kv_head_count, slot_count, head_dim = kv_cache.shape
    head_count = qkv.shape[1] - 2 * kv_head_count
    queries = qkv.new_empty(len(qkv), head_count, head_dim)
    _rope_and_write_kv_kernel[(len(qkv),)](
        qkv,
        norm_scales,
        rope_cos_sin,
        kv_cache,
        kv_slots,
        queries,
        slot_count,
        epsilon,
        HEADS=head_count,
        KV_HEADS=kv_head_count,
        HEAD_DIM=head_dim,
        HEAD_BLOCK=triton.next_power_of_2(head_count),
        KV_HEAD_BLOCK=triton.next_power_of_2(kv_head_count),
        launch_pdl=USE_PDL,
    )
    return queries
