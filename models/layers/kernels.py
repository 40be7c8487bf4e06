# mypy: disable-error-code="no-untyped-def"
"""Triton implementations of `ops`, which documents what each one computes."""

from inspect import unwrap

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.layers import ops
from models.layers.dependent_launch import USE_PDL, wait_for_prior_kernel

GELU_BLOCK, SWIGLU_BLOCK, VOCABULARY_BLOCK = 2048, 1024, 16_384
# Up to this many tokens, launch overhead dominates, so one fused GEMV kernel is faster than cuBLAS.
MAX_GEMV_TOKENS = 2
GEMV_OUTPUT_BLOCK, GEMV_WARPS = 2, 4


@triton.jit
def _layer_norm_kernel(
    x, scale, shift, residual_bias, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    channel = tl.arange(0, BLOCK)
    offset, mask = tl.program_id(0).to(tl.int64) * WIDTH + channel, channel < WIDTH
    row = tl.load(x + offset, mask, 0.0).to(tl.float32)
    y = tl.where(mask, row - tl.sum(row) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / WIDTH + 1e-5)
    y = y * tl.load(scale + channel, mask) + tl.load(shift + channel, mask)
    tl.store(out + offset, y, mask)
    if residual_bias is not None:
        tl.store(x + offset, row + tl.load(residual_bias + channel, mask), mask)


def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, residual_bias: Tensor | None) -> Tensor:
    out, width = torch.empty_like(x), len(scale)
    _layer_norm_kernel[(x.numel() // width,)](
        x, scale, shift, residual_bias, out, WIDTH=width, BLOCK=triton.next_power_of_2(width)
    )
    return out


@triton.jit
def compute_exact_gelu(x):
    """Use Abramowitz and Stegun 7.1.26, which is accurate to 2e-7 at half the cost of `tl.erf`."""
    t = tl.fdiv(1.0, 1 + 0.2316419 * tl.abs(x))
    series = 0.127414796 + t * (
        -0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))
    )
    tail = t * series * tl.exp(-0.5 * x * x)
    return x * tl.where(x < 0, tail, 1 - tail)


@triton.jit
def _gelu_kernel(x, bias, element_count, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    offset = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + offset, offset < element_count, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + offset % WIDTH)
    tl.store(x + offset, compute_exact_gelu(y), offset < element_count)


def gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    x = x.contiguous()
    grid = (triton.cdiv(x.numel(), GELU_BLOCK),)
    _gelu_kernel[grid](x, bias, x.numel(), WIDTH=x.shape[-1], BLOCK=GELU_BLOCK)
    return x


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The GELU epilogue of cuBLAS is the tanh approximation, with an error of up to 5e-4. That is
    # within 16-bit rounding, but too large for fp32.
    if bias is None or x.dtype == torch.float32:
        return gelu(x @ weight.T, bias)
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


@triton.jit
def _gemv_kernel(
    x, scale, epsilon, weight, out, IN_FEATURES: tl.constexpr, OUT_FEATURES: tl.constexpr,
    IS_GATED: tl.constexpr, INPUT_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr,
):  # fmt: skip
    """Compute OUTPUT_BLOCK outputs of one token.

    With `scale`, the input is RMS-normalised first. Without it, the result is added to `out`.
    """
    token, output = tl.program_id(1), tl.program_id(0) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    channel = tl.arange(0, INPUT_BLOCK)[None, :]
    input_mask, output_mask = channel < IN_FEATURES, output < OUT_FEATURES
    weight_rows = weight + output[:, None] * IN_FEATURES + channel
    weight_mask = input_mask & output_mask[:, None]
    weights = tl.load(weight_rows, weight_mask, 0.0)
    if IS_GATED:
        up_weights = tl.load(weight_rows + OUT_FEATURES * IN_FEATURES, weight_mask, 0.0)
    if scale is not None:
        scales = tl.load(scale + channel, input_mask, 0.0)
    wait_for_prior_kernel()
    vector = tl.load(x + token * IN_FEATURES + channel, input_mask, 0.0).to(tl.float32)
    if scale is None:
        inverse_rms, residual = 1.0, tl.load(out + token * OUT_FEATURES + output, output_mask)
    else:
        inverse_rms = tl.rsqrt(tl.sum(vector * vector, 1) / IN_FEATURES + epsilon)
        vector *= scales
    y = tl.sum(weights * vector, 1) * inverse_rms
    if IS_GATED:
        y *= tl.sigmoid(y) * tl.sum(up_weights * vector, 1) * inverse_rms
    if scale is None:
        y += residual
    tl.store(out + token * OUT_FEATURES + output, y, output_mask)


def _launch_gemv(
    x: Tensor, scale: Tensor | None, epsilon: float, weight: Tensor, out: Tensor
) -> Tensor:
    (token_count, out_features), in_features = out.shape, x.shape[1]
    _gemv_kernel[triton.cdiv(out_features, GEMV_OUTPUT_BLOCK), token_count](
        x, scale, epsilon, weight, out,
        IN_FEATURES=in_features, OUT_FEATURES=out_features, IS_GATED=len(weight) > out_features,
        INPUT_BLOCK=triton.next_power_of_2(in_features), OUTPUT_BLOCK=GEMV_OUTPUT_BLOCK,
        num_warps=GEMV_WARPS, launch_pdl=USE_PDL,
    )  # fmt: skip
    return out


def rms_norm_linear(x: Tensor, scale: Tensor, epsilon: float, weight: Tensor) -> Tensor:
    if len(x) > MAX_GEMV_TOKENS:
        return unwrap(ops.rms_norm_linear)(x, scale, epsilon, weight)
    return _launch_gemv(x, scale, epsilon, weight, x.new_empty(len(x), len(weight)))


@triton.jit
def _swiglu_kernel(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_prior_kernel()
    token, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + token * 2 * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + channel, channel < WIDTH, 0.0)
    tl.store(out + token * WIDTH + channel, gate * tl.sigmoid(gate) * up, channel < WIDTH)


def rms_norm_linear_swiglu(x: Tensor, scale: Tensor, epsilon: float, weight: Tensor) -> Tensor:
    token_count, width = len(x), len(weight) // 2
    out = x.new_empty(token_count, width)
    if token_count <= MAX_GEMV_TOKENS:
        return _launch_gemv(x, scale, epsilon, weight, out)
    gate_up = rms_norm_linear(x, scale, epsilon, weight)
    _swiglu_kernel[token_count, triton.cdiv(width, SWIGLU_BLOCK)](
        gate_up, out, WIDTH=width, BLOCK=SWIGLU_BLOCK, launch_pdl=USE_PDL
    )
    return out


def accumulate_linear(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if len(x) > MAX_GEMV_TOKENS:
        return unwrap(ops.accumulate_linear)(residual, x, weight)
    return _launch_gemv(x.contiguous(), None, 0.0, weight, residual)


@triton.jit
def _sample_greedy_kernel(logits, out, VOCABULARY_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    max_logit, best_token, exp_sum = -1e30, 0, 0.0
    for start in range(0, VOCABULARY_SIZE, BLOCK):
        token = start + tl.arange(0, BLOCK)
        mask = token < VOCABULARY_SIZE
        block = tl.load(logits + row * VOCABULARY_SIZE + token, mask, -float("inf")).to(tl.float32)
        block_max, block_index = tl.max(block, 0, return_indices=True)
        best_token = tl.where(block_max > max_logit, start + block_index, best_token)
        new_max = tl.maximum(max_logit, block_max)
        exp_sum = exp_sum * tl.exp(max_logit - new_max) + tl.sum(tl.exp(block - new_max))
        max_logit = new_max
    tl.store(out + 2 * row, best_token)
    tl.store(out + 2 * row + 1, -tl.log(exp_sum))


def sample_greedy(logits: Tensor) -> Tensor:
    row_count, vocabulary_size = logits.shape
    out = logits.new_empty(row_count, 2, dtype=torch.float32)
    _sample_greedy_kernel[(row_count,)](
        logits, out, VOCABULARY_SIZE=vocabulary_size, BLOCK=VOCABULARY_BLOCK, num_warps=16
    )
    return out
