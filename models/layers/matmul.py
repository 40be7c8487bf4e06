"""Matrix multiplication by a constant weight, which may be prepacked. Only `Linear` uses this.

On x86, `F.linear` repacks the weight on every call and does not use AVX-512 on AMD cores. oneDNN
accepts a weight that is packed once, and also computes in fp32.
"""

import os
import platform

import torch
import torch.nn.functional as F
from torch import Tensor

# oneDNN and PyTorch each cache JIT code for the last 1,024 shapes, which can exceed 1 GiB.
for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(variable, "64")


def prepack_weight(weight: Tensor) -> Tensor:
    """Return `weight` [out_features, in_features] in the fastest format for its device."""
    if weight.is_cpu and weight.dtype == torch.float32 and platform.machine() == "x86_64":
        return torch.ops.mkldnn._reorder_linear_weight(weight)
    return weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
