# mypy: disable-error-code="no-untyped-def"
"""Triton implementations of `ops`, which documents what each one computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.layers.online_softmax import get_dot_block_size, update_online_softmax

ATTENTION_BLOCK_BYTES = 128  # of one feature: 64 queries or keys in 16 bits
CONV_FRAME_BLOCK, CONV_CHANNEL_BLOCK = 16, 128


@triton.jit(do_not_specialize=["frame_count"])
def _attend_kernel(
    qkv, position_scores, position_bias, starts, stops, output, frame_count,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DISTANCES: tl.constexpr,
    FRAME_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program computes one head for a block of queries, which may span several clips."""
    width: tl.constexpr = HEADS * HEAD_DIM
    head, dim = tl.program_id(1), tl.arange(0, DIM_BLOCK)[None, :]
    frame = tl.program_id(0) * FRAME_BLOCK + tl.arange(0, FRAME_BLOCK)
    start = tl.load(starts + frame, frame < frame_count, frame_count)
    stop = tl.load(stops + frame, frame < frame_count, 0)
    first_key, last_key = tl.min(start), tl.max(stop)
    frame, start, stop = frame[:, None], start[:, None], stop[:, None]
    has_dim, feature = dim < HEAD_DIM, head * HEAD_DIM + dim
    has_query = (frame < frame_count) & has_dim
    query = tl.load(qkv + frame * 3 * width + feature, has_query, 0.0)
    position_scores += (head * frame_count + frame).to(tl.int64) * DISTANCES

    max_score = tl.full((FRAME_BLOCK, 1), -1e30, tl.float32)
    exp_sum = tl.zeros((FRAME_BLOCK, 1), tl.float32)
    accumulator = tl.zeros((FRAME_BLOCK, DIM_BLOCK), tl.float32)
    for block_start in range(first_key, last_key, FRAME_BLOCK):
        key_frame = block_start + tl.arange(0, FRAME_BLOCK)
        has_key = (key_frame[:, None] < last_key) & has_dim
        key = tl.load(qkv + key_frame[:, None] * 3 * width + width + feature, has_key, 0.0)
        value = tl.load(qkv + key_frame[:, None] * 3 * width + 2 * width + feature, has_key, 0.0)
        is_visible = (key_frame[None, :] >= start) & (key_frame[None, :] < stop)
        distance = DISTANCES // 2 + key_frame[None, :] - frame
        score = tl.dot(query, tl.trans(key), input_precision="ieee")
        score += tl.load(position_scores + distance, is_visible, 0.0)
        score += tl.load(position_bias + head * DISTANCES + distance, is_visible, 0.0)
        score = tl.where(is_visible, score * HEAD_DIM**-0.5, -1e30)
        max_score, exp_sum, accumulator = update_online_softmax(
            score, value, max_score, exp_sum, accumulator
        )
    # In a block of only padding frames, the loop does not run and `exp_sum` is 0.
    tl.store(output + frame * width + feature, accumulator / tl.maximum(exp_sum, 1.0), has_query)


def attend(
    qkv: Tensor, position_keys: Tensor, position_bias: Tensor, start: Tensor, stop: Tensor
) -> Tensor:
    frame_count, (head_count, head_dim, distance_count) = len(qkv), position_keys.shape
    queries = qkv.unflatten(1, (3, head_count, head_dim))[:, 0].transpose(0, 1)
    position_scores = torch.bmm(queries, position_keys)
    output = qkv.new_empty(frame_count, head_count * head_dim)
    frame_block = ATTENTION_BLOCK_BYTES // qkv.itemsize
    _attend_kernel[triton.cdiv(frame_count, frame_block), head_count](
        qkv, position_scores, position_bias, start, stop, output, frame_count,
        HEADS=head_count, HEAD_DIM=head_dim, DISTANCES=distance_count,
        FRAME_BLOCK=frame_block, DIM_BLOCK=get_dot_block_size(head_dim), num_stages=2,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["frame_count"])
def _convolve_kernel(
    x, weight, bias, starts, stops, output, frame_count,
    WIDTH: tl.constexpr, KERNEL_SIZE: tl.constexpr,
    FRAME_BLOCK: tl.constexpr, CHANNEL_BLOCK: tl.constexpr,
):  # fmt: skip
    frame = tl.program_id(0) * FRAME_BLOCK + tl.arange(0, FRAME_BLOCK)[:, None]
    channel = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[None, :]
    has_frame, has_channel = frame < frame_count, channel < WIDTH
    start, stop = tl.load(starts + frame, has_frame, 0), tl.load(stops + frame, has_frame, 0)
    y = tl.zeros((FRAME_BLOCK, CHANNEL_BLOCK), tl.float32) + tl.load(bias + channel, has_channel)
    for tap in tl.static_range(KERNEL_SIZE):
        source = frame + tap - KERNEL_SIZE // 2
        mask = (source >= start) & (source < stop) & has_channel
        value = tl.load(x + source * 2 * WIDTH + channel, mask, 0.0).to(tl.float32)
        gate = tl.load(x + source * 2 * WIDTH + WIDTH + channel, mask, 0.0).to(tl.float32)
        y += value * tl.sigmoid(gate) * tl.load(weight + tap * WIDTH + channel, has_channel)
    tl.store(output + frame * WIDTH + channel, y * tl.sigmoid(y), has_frame & has_channel)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    frame_count, (kernel_size, width) = len(x), weight.shape
    output = x.new_empty(frame_count, width)
    grid = (triton.cdiv(frame_count, CONV_FRAME_BLOCK), triton.cdiv(width, CONV_CHANNEL_BLOCK))
    _convolve_kernel[grid](
        x, weight, bias, start, stop, output, frame_count,
        WIDTH=width, KERNEL_SIZE=kernel_size,
        FRAME_BLOCK=CONV_FRAME_BLOCK, CHANNEL_BLOCK=CONV_CHANNEL_BLOCK,
    )  # fmt: skip
    return output
