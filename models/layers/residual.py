"""A pre-norm residual connection, fused so that the addition needs no kernel of its own."""

from dataclasses import dataclass

from torch import Tensor

from models.layers.linear import Linear
from models.layers.norm import LayerNorm


@dataclass(frozen=True, kw_only=True)
class PreNormResidual:
    """The outer parts of `x += projection(f(norm(x))) + bias`. Call each method once, in order."""

    norm: LayerNorm
    projection: Linear
    bias: Tensor | None

    def apply_norm(self, x: Tensor) -> Tensor:
        """Return `norm(x)`, and add `bias` to `x` in place."""
        return self.norm(x, self.bias)

    def add_residual(self, x: Tensor, hidden: Tensor) -> None:
        """Add the projection of `hidden`, the output of `f`, to `x` [tokens, width] in place."""
        self.projection.accumulate(x, hidden)
