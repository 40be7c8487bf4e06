"""Compares the decoder's Triton kernel with its PyTorch reference."""

import pytest
import torch

from models.autoregressive import ops
from tests.support.kernels import DEVICE_TYPE, assert_kernel_matches

pytest.importorskip("triton")

from models.autoregressive import kernels


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize(
    ("token_count", "group_size", "head_dim"), [(1, 1, 64), (16, 1, 64), (1, 2, 128), (16, 2, 128)]
)
def test_attend_to_cache_matches_reference(noise, token_count, group_size, head_dim, is_causal):
    qkv = noise(3 * token_count, 3, 2 * group_size, head_dim)
    queries = qkv[:, 0].unflatten(0, (3, token_count))  # a strided view, as in the models
    kv_cache = noise(2, 2, 500, head_dim)
    kv_offsets = torch.tensor([0, 37, 301], device=DEVICE_TYPE)
    context_lengths = torch.tensor([1, 200, 129], device=DEVICE_TYPE)
    assert_kernel_matches(
        ops, kernels, "attend_to_cache", queries, kv_cache, kv_offsets, context_lengths, is_causal
    )
