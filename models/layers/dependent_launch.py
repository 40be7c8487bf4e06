# mypy: disable-error-code="no-untyped-def"
"""Programmatic dependent launch (PDL): on Hopper and later, consecutive kernels can overlap.

A kernel that is launched with `launch_pdl=USE_PDL` may read weights immediately. It must call
`wait_for_prior_kernel` before any other read, and before any write.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

USE_PDL: bool = cuda_capability_geq(9)
_USE_PDL = tl.constexpr(USE_PDL)


@triton.jit
def wait_for_prior_kernel():
    if _USE_PDL:
        gdc_launch_dependents()
        gdc_wait()
