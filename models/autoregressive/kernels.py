# mypy: disable-error-code="no-untyped-def"
"""Triton versions of the functions in `ops`, which documents their arguments."""

import triton
import triton.language as tl
from torch import Tensor

from models.layers.dependent_launch import USE_PDL, wait_for_prior_kernel
from models.layers.online_softmax import get_dot_block_size, update_online_softmax

KEY_BLOCK_BYTES = 16384


@triton.jit
def _attend_to_cache_kernel(
    queries_ptr, kv_cache_ptr, kv_offsets_ptr, context_lengths_ptr, output_ptr,
    kv_stride, head_stride, SLOT_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    IS_CAUSAL: tl.constexpr, QUERY_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
):  # fmt: skip
    """One program per row and KV head, so that a group of query heads reads each key once."""
    wait_for_prior_kernel()
    row, kv_head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    query_index, dim = tl.arange(0, QUERY_BLOCK)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    token = query_index // GROUP_SIZE
    channel = (kv_head * GROUP_SIZE + query_index % GROUP_SIZE) * HEAD_DIM + dim
    is_query = token < TOKENS
    query = tl.load(queries_ptr + (row * TOKENS + token) * TOKEN_STRIDE + channel, is_query, 0.0)
    kv_offset = tl.load(kv_offsets_ptr + row)
    context_length = tl.load(context_lengths_ptr + row).to(tl.int32)
    key_ptrs = kv_cache_ptr + kv_head * head_stride + kv_offset * SLOT_STRIDE + dim
    value_ptrs = key_ptrs + kv_stride
    key_count = context_length + IS_CAUSAL * (TOKENS - 1)

    max_score = tl.full((QUERY_BLOCK, 1), -1e30, tl.float32)
    exp_sum = tl.zeros((QUERY_BLOCK, 1), tl.float32)
    accumulator = tl.zeros((QUERY_BLOCK, HEAD_DIM), tl.float32)
    for block_start in range(0, key_count, KEY_BLOCK):
        slot = block_start + tl.arange(0, KEY_BLOCK)
        key = tl.load(key_ptrs + slot[:, None] * SLOT_STRIDE, slot[:, None] < key_count, 0.0)
        value = tl.load(value_ptrs + slot[:, None] * SLOT_STRIDE, slot[:, None] < key_count, 0.0)
        score = tl.dot(query, tl.trans(key), input_precision="ieee") * HEAD_DIM**-0.5
        score = tl.where(slot[None, :] < context_length + IS_CAUSAL * token, score, -1e30)
        max_score, exp_sum, accumulator = update_online_softmax(
            score, value, max_score, exp_sum, accumulator
        )
    output_ptrs = output_ptr + (row * TOKENS + token) * KV_HEADS * GROUP_SIZE * HEAD_DIM + channel
    tl.store(output_ptrs, accumulator / exp_sum, is_query)


def attend_to_cache(
    queries: Tensor, kv_cache: Tensor, kv_offsets: Tensor, context_lengths: Tensor, is_causal: bool
) -> Tensor:
    row_count, token_count, head_count, head_dim = queries.shape
    kv_head_count = kv_cache.shape[1]
    group_size = head_count // kv_head_count
    kv_stride, head_stride, slot_stride, _ = kv_cache.stride()
    output = queries.new_empty(row_count * token_count, head_count * head_dim)
    _attend_to_cache_kernel[row_count, kv_head_count](
        queries,
        kv_cache,
        kv_offsets,
        context_lengths,
        output,
        kv_stride,
        head_stride,
        SLOT_STRIDE=slot_stride,
        TOKEN_STRIDE=queries.stride(0) // token_count,
        TOKENS=token_count,
        KV_HEADS=kv_head_count,
        GROUP_SIZE=group_size,
        HEAD_DIM=head_dim,
        IS_CAUSAL=int(is_causal),
        QUERY_BLOCK=get_dot_block_size(token_count * group_size),
        KEY_BLOCK=KEY_BLOCK_BYTES // (head_dim * kv_cache.itemsize),
        launch_pdl=USE_PDL,
    )
    return output
