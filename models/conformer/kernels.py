# mypy: disable-error-code="no-untyped-def"
"""Triton implementations of `ops`, which documents the arguments and shapes."""

import triton
import triton.language as tl
from torch import Tensor

from models.conformer.layout import ChunkColumn
from models.layers.online_softmax import get_dot_block_size, update_online_softmax

KEY_BLOCK = 16
ATTENTION_WARP_COUNT = 2
PIXEL_BLOCK = 32  # a pixel is one (row, time, frequency bin) of a subsampling output
CHANNEL_BLOCK = 64

# A kernel can read a global only if it is a `tl.constexpr`.
COLUMN_COUNT = tl.constexpr(len(ChunkColumn))
SLOT = tl.constexpr(ChunkColumn.SLOT.value)
POSITION = tl.constexpr(ChunkColumn.POSITION.value)
IN_BATCH_FRAMES = tl.constexpr(ChunkColumn.IN_BATCH_FRAMES.value)


@triton.jit
def _load_stem_patches(mel, time, frequency, start_time, has_pixel, MEL_BINS):
    """Load the 3x3 input patch of each stem output, padded from 9 to 16 values for `tl.dot`."""
    tap = tl.arange(0, 16)[None, :]
    mel_time, mel_bin = 2 * time + tap // 3, 2 * frequency + tap % 3 - 2
    is_valid = (
        has_pixel & (tap < 9) & (start_time + mel_time >= 0) & (mel_bin >= 0) & (mel_bin < MEL_BINS)
    )
    return tl.load(mel + mel_time * MEL_BINS + mel_bin, is_valid, 0.0)


@triton.jit(do_not_specialize=["pixel_count"])
def _subsample_kernel(
    source, chunk_table, stem_weight, stem_bias, weight, bias, output, pixel_count,
    HAS_STEM: tl.constexpr, OUT_TIMES: tl.constexpr, IN_BINS: tl.constexpr, MEL_BINS: tl.constexpr,
    CHANNELS: tl.constexpr, PIXEL_BLOCK: tl.constexpr, CHANNEL_BLOCK: tl.constexpr,
):  # fmt: skip
    """Apply ReLU and a depthwise 3x3 convolution with stride 2.

    [2 * OUT_TIMES + 1, IN_BINS] -> [OUT_TIMES, IN_BINS // 2 + 1] per row and channel. With
    HAS_STEM, `source` holds mel features, and the input is the stem's output. That is four times
    the size of `output`, so it is computed here and never stored.
    """
    out_bins: tl.constexpr = IN_BINS // 2 + 1
    pixel = tl.program_id(0) * PIXEL_BLOCK + tl.arange(0, PIXEL_BLOCK)[:, None]
    channel = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[None, :]
    has_pixel, has_channel = pixel < pixel_count, channel < CHANNELS
    row = pixel // (OUT_TIMES * out_bins)
    out_time, out_bin = pixel // out_bins % OUT_TIMES, pixel % out_bins
    position = tl.load(chunk_table + row * COLUMN_COUNT + POSITION, has_pixel, 0)
    start_time = 4 * position - 6 if HAS_STEM else 2 * position - 2
    if HAS_STEM:
        tap = tl.arange(0, 16)[:, None]
        filters = tl.load(stem_weight + tap * CHANNELS + channel, (tap < 9) & has_channel, 0.0)
        stem_shift = tl.load(stem_bias + channel, has_channel, 0.0)

    y = tl.zeros((PIXEL_BLOCK, CHANNEL_BLOCK), tl.float32)
    for i in tl.static_range(3):
        for j in tl.static_range(3):
            in_time, in_bin = 2 * out_time + i, 2 * out_bin + j - 2
            is_valid = has_pixel & (start_time + in_time >= 0) & (in_bin >= 0) & (in_bin < IN_BINS)
            if HAS_STEM:
                mel = source + row * (4 * OUT_TIMES + 3) * MEL_BINS
                patches = _load_stem_patches(
                    mel, in_time, in_bin, 8 * position - 14, has_pixel, MEL_BINS
                )
                x = tl.dot(patches.to(filters.dtype), filters, input_precision="ieee") + stem_shift
            else:
                in_pixel = (row * (2 * OUT_TIMES + 1) + in_time) * IN_BINS + in_bin
                offset = in_pixel * CHANNELS + channel
                x = tl.load(source + offset, is_valid & has_channel, 0.0).to(tl.float32)
            tap_weight = tl.load(weight + (3 * i + j) * CHANNELS + channel, has_channel)
            tap_weight = tap_weight.to(tl.float32)
            y += tl.where(is_valid, tl.maximum(x, 0.0), 0.0) * tap_weight
    y += tl.load(bias + channel, has_channel).to(tl.float32)
    tl.store(output + pixel * CHANNELS + channel, y, has_pixel & has_channel)


def _launch_subsample_kernel(
    source: Tensor,
    chunk_table: Tensor,
    *,
    stem_weight: Tensor,
    stem_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    has_stem: bool,
    out_times: int,
    in_bins: int,
) -> Tensor:
    channel_count = len(bias)
    output = bias.new_empty(len(chunk_table), out_times, in_bins // 2 + 1, channel_count)
    pixel_count = output.numel() // channel_count
    grid = (triton.cdiv(pixel_count, PIXEL_BLOCK), triton.cdiv(channel_count, CHANNEL_BLOCK))
    _subsample_kernel[grid](
        source, chunk_table, stem_weight, stem_bias, weight, bias, output, pixel_count,
        has_stem, out_times, in_bins, source.shape[2], channel_count, PIXEL_BLOCK, CHANNEL_BLOCK,
    )  # fmt: skip
    return output


def subsample_mel(
    mel: Tensor,
    chunk_table: Tensor,
    stem_weight: Tensor,
    stem_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
) -> Tensor:
    return _launch_subsample_kernel(
        mel,
        chunk_table,
        stem_weight=stem_weight,
        stem_bias=stem_bias,
        weight=weight,
        bias=bias,
        has_stem=True,
        out_times=mel.shape[1] // 4,
        in_bins=mel.shape[2] // 2 + 1,
    )


def subsample_hidden(x: Tensor, chunk_table: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _launch_subsample_kernel(
        x,
        chunk_table,
        stem_weight=weight,  # without a stem, these two are not read
        stem_bias=bias,
        weight=weight,
        bias=bias,
        has_stem=False,
        out_times=x.shape[1] // 2,
        in_bins=x.shape[2],
    )


@triton.jit(do_not_specialize=["frame_count"])
def _attend_kernel(
    qkv, position_scores, position_bias, kv_cache, chunk_table, output, frame_count,
    CHUNK_FRAMES: tl.constexpr, RING_SIZE: tl.constexpr, HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, DISTANCES: tl.constexpr, QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program computes one head of one chunk."""
    width: tl.constexpr = HEADS * HEAD_DIM
    row, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    slot = tl.load(chunk_table + row * COLUMN_COUNT + SLOT).to(tl.int64)
    position = tl.load(chunk_table + row * COLUMN_COUNT + POSITION)
    in_batch_frames = tl.load(chunk_table + row * COLUMN_COUNT + IN_BATCH_FRAMES)
    query_index, dim = tl.arange(0, QUERY_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    has_dim, feature = dim < HEAD_DIM, head * HEAD_DIM + dim
    has_query, frame = query_index < CHUNK_FRAMES, row * CHUNK_FRAMES + query_index
    kv_cache += slot * RING_SIZE * 2 * width

    chunk_qkv = qkv + frame * 3 * width + feature
    query = tl.load(chunk_qkv, has_query & has_dim, 0.0)
    max_score = tl.full((QUERY_BLOCK, 1), -1e30, tl.float32)
    exp_sum = tl.zeros((QUERY_BLOCK, 1), tl.float32)
    accumulator = tl.zeros((QUERY_BLOCK, DIM_BLOCK), tl.float32)
    for min_age in range(0, RING_SIZE, KEY_BLOCK):
        age = min_age + tl.arange(0, KEY_BLOCK)  # in frames before the chunk's last frame
        time = position + CHUNK_FRAMES - 1 - age
        has_key = (age < RING_SIZE) & (time >= 0)
        batch_kv = qkv + (row * CHUNK_FRAMES + CHUNK_FRAMES - 1 - age) * 3 * width + width
        is_in_batch = age < in_batch_frames + CHUNK_FRAMES
        kv = tl.where(is_in_batch, batch_kv, kv_cache + time % RING_SIZE * 2 * width)
        key = tl.load(kv[:, None] + feature, has_key[:, None] & has_dim, 0.0)
        value = tl.load(kv[:, None] + width + feature, has_key[:, None] & has_dim, 0.0)

        distance, has_score = age[None, :] + query_index, has_query & has_key[None, :]
        score = tl.dot(query, tl.trans(key), input_precision="ieee")
        score_row = head * frame_count + frame
        score += tl.load(position_scores + score_row * DISTANCES + distance, has_score, 0.0)
        score += tl.load(position_bias + head * DISTANCES + distance, has_score, 0.0)
        score = tl.where(has_key[None, :], score * HEAD_DIM**-0.5, -1e30)
        max_score, exp_sum, accumulator = update_online_softmax(
            score, value, max_score, exp_sum, accumulator
        )
    tl.store(output + frame * width + feature, accumulator / exp_sum, has_query & has_dim)

    is_cached = (query_index < tl.where(in_batch_frames == 0, CHUNK_FRAMES, 0)) & has_dim
    cache_entry = kv_cache + (position + query_index) % RING_SIZE * 2 * width + feature
    tl.store(cache_entry, tl.load(chunk_qkv + width, is_cached), is_cached)
    tl.store(cache_entry + width, tl.load(chunk_qkv + 2 * width, is_cached), is_cached)


def attend(
    qkv: Tensor,
    position_scores: Tensor,
    position_bias: Tensor,
    kv_cache: Tensor,
    chunk_table: Tensor,
) -> Tensor:
    frame_count, width = len(qkv), qkv.shape[1] // 3
    head_count, distance_count = position_bias.shape
    chunk_frames, head_dim = frame_count // len(chunk_table), width // head_count
    output = qkv.new_empty(frame_count, width)
    _attend_kernel[(len(chunk_table) * head_count,)](
        qkv, position_scores, position_bias, kv_cache, chunk_table, output, frame_count,
        chunk_frames, kv_cache.shape[1], head_count, head_dim, distance_count,
        get_dot_block_size(chunk_frames), KEY_BLOCK, get_dot_block_size(head_dim),
        num_warps=ATTENTION_WARP_COUNT,
    )  # fmt: skip
    return output


@triton.jit
def _load_glu(x, mask, WIDTH):
    gate = tl.sigmoid(tl.load(x + WIDTH, mask, 0.0).to(tl.float32))
    return (tl.load(x, mask, 0.0) * gate).to(x.dtype.element_ty)


@triton.jit
def _convolve_kernel(
    x, weight, bias, norm_scale, norm_shift, conv_cache, chunk_table, output,
    CHUNK_FRAMES: tl.constexpr, KERNEL_SIZE: tl.constexpr, WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program computes one frame."""
    ring_size: tl.constexpr = KERNEL_SIZE - 1 + CHUNK_FRAMES
    frame = tl.program_id(0)
    row, frame_in_chunk = frame // CHUNK_FRAMES, frame % CHUNK_FRAMES
    slot = tl.load(chunk_table + row * COLUMN_COUNT + SLOT).to(tl.int64)
    time = tl.load(chunk_table + row * COLUMN_COUNT + POSITION) + frame_in_chunk
    in_batch_frames = tl.load(chunk_table + row * COLUMN_COUNT + IN_BATCH_FRAMES)
    channel = tl.arange(0, WIDTH_BLOCK)
    has_channel = channel < WIDTH
    conv_cache += slot * ring_size * WIDTH + channel

    y = tl.load(bias + channel, has_channel, 0.0).to(tl.float32)
    max_batch_age = in_batch_frames + frame_in_chunk
    for age in tl.static_range(KERNEL_SIZE):
        is_in_batch = channel < tl.where(age <= max_batch_age, WIDTH, 0)
        is_in_cache = channel < tl.where((age > max_batch_age) & (age <= time), WIDTH, 0)
        from_batch = _load_glu(x + (frame - age) * 2 * WIDTH + channel, is_in_batch, WIDTH)
        from_cache = tl.load(conv_cache + (time - age) % ring_size * WIDTH, is_in_cache, 0.0)
        tap_weight = tl.load(weight + (KERNEL_SIZE - 1 - age) * WIDTH + channel, has_channel, 0.0)
        y += tl.where(is_in_batch, from_batch, from_cache).to(tl.float32) * tap_weight
        if age == 0:
            current = from_batch
    cache_entry = conv_cache + time % ring_size * WIDTH
    tl.store(cache_entry, current, channel < tl.where(in_batch_frames == 0, WIDTH, 0))

    y = tl.where(has_channel, y - tl.sum(y) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / WIDTH + 1e-5)
    y = y * tl.load(norm_scale + channel, has_channel) + tl.load(norm_shift + channel, has_channel)
    tl.store(output + frame * WIDTH + channel, y * tl.sigmoid(y), has_channel)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm_scale: Tensor,
    norm_shift: Tensor,
    conv_cache: Tensor,
    chunk_table: Tensor,
) -> Tensor:
    frame_count, width = len(x), len(bias)
    output = x.new_empty(frame_count, width)
    _convolve_kernel[(frame_count,)](
        x, weight, bias, norm_scale, norm_shift, conv_cache, chunk_table, output,
        frame_count // len(chunk_table), len(weight), width, triton.next_power_of_2(width),
    )  # fmt: skip
    return output
