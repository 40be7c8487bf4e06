"""PyTorch references of the fused operations that families share. `kernels` has them in Triton."""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.layers.kernel_dispatch import dispatch_to_kernel
from models.layers.matmul import linear


@dispatch_to_kernel
def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, residual_bias: Tensor | None) -> Tensor:
    """Return the LayerNorm of `x`. Then add `residual_bias` to `x` in place, in the same pass."""
    normalized = F.layer_norm(x, scale.shape, scale, shift)
    if residual_bias is not None:
        x += residual_bias
    return normalized


@dispatch_to_kernel
def gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    """Return the exact GELU of `x + bias`. It may overwrite `x`."""
    return F.gelu(x if bias is None else x + bias)


@dispatch_to_kernel
def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.gelu(linear(x, weight, bias))


@dispatch_to_kernel
def rms_norm_linear(x: Tensor, scale: Tensor, epsilon: float, weight: Tensor) -> Tensor:
    return linear(F.rms_norm(x, scale.shape, scale, epsilon), weight)


@dispatch_to_kernel
def rms_norm_linear_swiglu(x: Tensor, scale: Tensor, epsilon: float, weight: Tensor) -> Tensor:
    """[tokens, in_features] -> [tokens, out_features / 2]. The first half is the gate."""
    gate, up = rms_norm_linear(x, scale, epsilon, weight).chunk(2, dim=1)
    return F.silu(gate) * up


@dispatch_to_kernel
def accumulate_linear(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Add `x @ weight.T` to `residual` in place, and return it."""
    return residual.add_(linear(x, weight)) if weight.is_mkldnn else residual.addmm_(x, weight.T)


@dispatch_to_kernel
def sample_greedy(logits: Tensor) -> Tensor:
    """[rows, vocabulary] -> [rows, 2] in fp32: the most likely token, and its log probability."""
    logprob, token = F.log_softmax(logits, dim=1, dtype=torch.float32).max(dim=1)
    return torch.stack([token, logprob], dim=1)
