"""Each Triton kernel against its PyTorch reference."""

from functools import partial

import pytest
import torch

from models.layers import ops
from tests.support.kernels import assert_kernel_matches

pytest.importorskip("triton")

from models.layers import kernels

assert_matches_reference = partial(assert_kernel_matches, ops, kernels)


@pytest.mark.parametrize("has_bias", [True, False])
def test_layer_norm_and_gelu_kernels_match_reference(noise, has_bias):
    bias = noise(96) if has_bias else None
    assert_matches_reference("layer_norm", noise(5, 96) + 3, noise(96), noise(96), bias)
    assert_matches_reference("linear_gelu", noise(40, 64), noise(96, 64) / 8, bias)
    x = 3 * noise(3, 10, 96)
    expected = ops.gelu.__wrapped__(x.double(), bias).to(x.dtype)
    torch.testing.assert_close(kernels.gelu(x, bias), expected)


@pytest.mark.parametrize("token_count", [1, 2, 5])
def test_gemv_kernel_matches_reference(noise, monkeypatch, token_count):
    # Above this limit the wrappers call the reference itself, and the test could not fail.
    monkeypatch.setattr(kernels, "MAX_GEMV_TOKENS", token_count)
    x, scale, weight = noise(token_count, 96), noise(96), noise(44, 96) / 8
    assert_matches_reference("rms_norm_linear", x, scale, 1e-6, weight)
    assert_matches_reference("rms_norm_linear_swiglu", x, scale, 1e-6, weight)
    assert_matches_reference("accumulate_linear", noise(token_count, 44), x, weight)


def test_swiglu_kernel_matches_reference_above_gemv_limit(noise):
    x, weight = noise(kernels.MAX_GEMV_TOKENS + 3, 96), noise(44, 96) / 8
    assert_matches_reference("rms_norm_linear_swiglu", x, noise(96), 1e-6, weight)


def test_sample_greedy_kernel_matches_reference_with_ties_and_masked_blocks(noise):
    logits = 3 * noise(4, 40_000)
    logits[1, 39_999], logits[2, [5, 20_000]], logits[3, :17_000] = 20, 20, -torch.inf
    expected = ops.sample_greedy.__wrapped__(logits)
    torch.testing.assert_close(kernels.sample_greedy(logits), expected, atol=1e-4, rtol=0)
