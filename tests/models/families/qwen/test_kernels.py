"""Compares Qwen3-ASR's Triton kernels with their PyTorch references."""

import pytest
import torch

from models.families.qwen import ops
from tests.support.kernels import DEVICE_TYPE, assert_kernel_matches

pytest.importorskip("triton")

from models.families.qwen import kernels


@pytest.mark.parametrize(("head_count", "kv_head_count"), [(16, 8), (6, 3)])
def test_apply_rope_and_write_kv_matches_reference(noise, head_count, kv_head_count):
    qkv = noise(3, head_count + 2 * kv_head_count, 128)
    norm_scales, rope_cos_sin = noise(2, 128), noise(3, 2, 64).float()
    kv_cache = noise(2, kv_head_count, 9, 128)
    kv_slots = torch.tensor([7, 0, 3], device=DEVICE_TYPE)
    arguments = qkv, norm_scales, rope_cos_sin, kv_cache, kv_slots, 1e-6
    assert_kernel_matches(ops, kernels, "apply_rope_and_write_kv", *arguments)


def test_apply_conv_stem_matches_reference(noise):
    mel, conv_weight, bias = noise(2, 10, 15).float(), noise(9, 160), noise(160)
    assert_kernel_matches(ops, kernels, "apply_conv_stem", mel, conv_weight, bias)
