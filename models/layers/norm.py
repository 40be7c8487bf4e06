"""Normalisation layers, over the last axis."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from models.layers.ops import layer_norm


@dataclass(frozen=True, kw_only=True)
class LayerNorm:
    scale: Tensor
    shift: Tensor

    def __call__(self, x: Tensor, residual_bias: Tensor | None = None) -> Tensor:
        """Return normalised `x`. Then add `residual_bias`, if given, to `x` in place."""
        return layer_norm(x, self.scale, self.shift, residual_bias)


@dataclass(frozen=True, kw_only=True)
class RmsNorm:
    scale: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.scale.shape, self.scale, self.epsilon)
