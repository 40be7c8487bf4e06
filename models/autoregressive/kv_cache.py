"""The layout of a decoder's KV cache, which is a pool with one row, or slot, per token.

A sequence allocates contiguous slots. Its token at `position` uses slot `kv_offset + position`.
"""

import torch
from torch import Tensor

from cuda_cache.arena import ROWS, CapacityRequest, TensorSpec

PREFILL_BLOCK_TOKENS = 16  # per row of a prefill batch
# A padded prefill block or a multi-step decode launch writes up to this far past a sequence's end.
KV_PADDING_SLOTS = PREFILL_BLOCK_TOKENS
MAX_KV_CACHE_BYTES = 32 << 30  # larger batches gain no throughput


def make_kv_specs(
    *, layer_count: int, kv_head_count: int, head_dim: int, hidden_size: int, dtype: torch.dtype
) -> dict[str, TensorSpec]:
    """Return the pool's tensors: keys and values, and the last hidden state of prefilled tokens."""
    return {
        "kv": TensorSpec((layer_count, 2, kv_head_count, ROWS, head_dim), dtype),
        "hidden": TensorSpec((ROWS, hidden_size), dtype),
    }


def make_kv_capacity_request(
    specs: dict[str, TensorSpec], *, requested_slots: int, max_sequence_slots: int
) -> CapacityRequest:
    """Request at most `MAX_KV_CACHE_BYTES`, and at least the slots of the longest sequence."""
    slot_bytes = sum(spec.get_bytes(1) for spec in specs.values())
    return CapacityRequest(
        requested=min(requested_slots, MAX_KV_CACHE_BYTES // slot_bytes), minimum=max_sequence_slots
    )


def expand_indices(starts: Tensor, count: int) -> Tensor:
    """Return `count` consecutive indices from each of `starts` [rows], as [rows * count]."""
    if count == 1:  # saves two kernels in each decode step
        return starts
    return (starts[:, None] + torch.arange(count, device=starts.device)).flatten()
