"""The linear layer. It hides its weight's format, so that a family works in every precision."""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.layers import int8, ops
from models.layers.matmul import linear, prepack_weight
from models.layers.norm import RmsNorm


class Linear:
    """`x @ weight.T + bias`, alone or fused with a neighbouring operation.

    `weight` is [out_features, in_features]. Unless a method says otherwise, `x` is
    [..., in_features].
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.out_features, self.in_features = weight.shape
        self._weight = prepack_weight(weight)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self._weight, self._bias)

    def forward_without_bias(self, x: Tensor) -> Tensor:
        return linear(x, self._weight)

    def forward_gelu(self, x: Tensor) -> Tensor:
        """Return `gelu(self(x))` for `x` of [tokens, in_features]."""
        return ops.linear_gelu(x, self._weight, self._bias)

    def forward_normalized(self, x: Tensor, norm: RmsNorm) -> Tensor:
        """Return `self(norm(x))` for contiguous `x` of [tokens, in_features], without a bias."""
        assert self._bias is None
        return ops.rms_norm_linear(x, norm.scale, norm.epsilon, self._weight)

    def forward_swiglu(self, x: Tensor, norm: RmsNorm) -> Tensor:
        """Return `silu(gate) * up`, from the two halves of `forward_normalized(x, norm)`."""
        assert self._bias is None
        return ops.rms_norm_linear_swiglu(x, norm.scale, norm.epsilon, self._weight)

    def accumulate(self, residual: Tensor, x: Tensor) -> None:
        """Add `self(x)` to `residual` [tokens, out_features] in place, without a bias."""
        assert self._bias is None
        ops.accumulate_linear(residual, x, self._weight)

    def get_embedding_view(self) -> Tensor | None:
        """Return the weight for a tied embedding to share, or None if its format has no rows."""
        return None if self._weight.is_mkldnn else self._weight


class Float32OutputLinear(Linear):
    """A `Linear` with a bias, whose call returns the fp32 sums of its 16-bit inputs unrounded."""

    def __call__(self, x: Tensor) -> Tensor:
        if not x.is_cuda:  # only CUDA has `out_dtype`, so the weight is in fp32 elsewhere
            return super().__call__(x.float())
        assert self._bias is not None
        rows = x.reshape(-1, self.in_features)
        output = torch.addmm(self._bias, rows, self._weight.T, out_dtype=torch.float32)
        return output.view(*x.shape[:-1], self.out_features)


class Int8Linear(Linear):
    """A `Linear` for x86 CPUs that multiplies in int8. Its inputs and outputs are fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.out_features, self.in_features = weight.shape
        self._matmul = int8.select_matmul_class()(*int8.quantize_weight(weight))
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if self._bias is None:
            return self.forward_without_bias(x)
        product, scales = self._multiply(x)
        torch.addcmul(self._bias, product, scales, out=product)
        return product.view(*x.shape[:-1], self.out_features)

    def forward_without_bias(self, x: Tensor) -> Tensor:
        product, scales = self._multiply(x)
        return product.mul_(scales).view(*x.shape[:-1], self.out_features)

    def forward_gelu(self, x: Tensor) -> Tensor:
        return torch.ops.aten.gelu_(self(x))

    def forward_normalized(self, x: Tensor, norm: RmsNorm) -> Tensor:
        assert self._bias is None
        return self(norm(x))

    def forward_swiglu(self, x: Tensor, norm: RmsNorm) -> Tensor:
        gate, up = self.forward_normalized(x, norm).chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    def accumulate(self, residual: Tensor, x: Tensor) -> None:
        assert self._bias is None
        residual.addcmul_(*self._multiply(x))

    def get_embedding_view(self) -> Tensor | None:
        return None

    def _multiply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return two factors of `x @ weight.T`: [rows, out_features] and [rows, 1].

        The caller multiplies them in the same pass that adds the bias or the residual.
        """
        rows = x.reshape(-1, self.in_features).contiguous()
        scales = int8.compute_row_scales(rows)
        return self._matmul(rows * scales.reciprocal()), scales
