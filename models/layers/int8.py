"""Int8 matrix multiplication on x86 CPUs. Only `Int8Linear` uses this.

A weight has one scale per output row. Activations are quantized on each call with one scale per
row, so a row's result is independent of the other rows in its batch.
"""

import functools
import platform
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

INT8_MAX = 127
ZERO_POINT = 128  # the instructions multiply uint8 activations by int8 weights
MIN_MAGNITUDE = 1e-20  # keeps the scale of an all-zero row invertible
QUANTIZE_BLOCK_ELEMENTS = 1 << 17  # a block's temporaries stay in the CPU cache
# Adding this to an fp32 value rounds it to an integer, which is left in the low mantissa bits.
ROUNDING_OFFSET = 1.5 * 2**23

# FBGEMM takes seconds to pack a large model, so packing overlaps with the rest of loading.
_packing_executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="pack-weights")


def is_int8_supported() -> bool:
    return platform.machine() == "x86_64"


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 values of fp32 `weight` [out_features, in_features], and each row's scale.

    Without VNNI, `vpmaddubsw` adds the products of columns 2i and 2i + 1 in saturating int16. The
    scale therefore also bounds the sum of each such pair, to 128 after rounding: 255 * 128 fits.
    That costs less than 7-bit weights or activations. It applies with VNNI too, so that accuracy
    is the same on every CPU.
    """
    # NumPy is single-threaded. PyTorch's threads would stall on each block while cores are busy.
    source = weight.detach().numpy()
    values, scales = np.empty(source.shape, np.int8), np.empty(len(source), np.float32)
    block_rows = max(1, QUANTIZE_BLOCK_ELEMENTS // source.shape[1])
    for start in range(0, len(source), block_rows):
        rows = slice(start, start + block_rows)
        block = source[rows]
        pair_magnitudes = np.abs(block[:, :-1:2] + block[:, 1::2]).max(1, initial=MIN_MAGNITUDE)
        scales[rows] = np.maximum(np.abs(block).max(1), pair_magnitudes) / INT8_MAX
        values[rows] = np.rint(block / scales[rows, None])
    return torch.from_numpy(values), torch.from_numpy(scales)


def compute_row_scales(x: Tensor) -> Tensor:
    """[rows, columns] -> [rows, 1]: the divisor that maps each row into [-127, 127]."""
    # `abs` would allocate a copy of `x`, and `aminmax` is not vectorized along rows.
    magnitudes = x.amin(1, keepdim=True).neg_().clamp_min_(x.amax(1, keepdim=True))
    return magnitudes.clamp_min_(MIN_MAGNITUDE).div_(INT8_MAX)


class OnednnMatmul:
    """The faster backend with VNNI or AMX. Without them, it repacks the weight on every call."""

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        self._weight = torch.ops.onednn.qlinear_prepack(values, None)
        self._scales = scales
        self._zero_points = torch.zeros(1, dtype=torch.int64)

    def __call__(self, x: Tensor) -> Tensor:
        """Return `round(x) @ weight.T` for contiguous `x` in [-127, 127], which is overwritten."""
        # A direct conversion from fp32 to uint8 truncates, and is not vectorized.
        quantized = x.add_(ROUNDING_OFFSET + ZERO_POINT).view(torch.int32).to(torch.uint8)
        return torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, ZERO_POINT, self._weight, self._scales, self._zero_points,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip


class FbgemmMatmul:
    """The faster backend with AVX2 but no VNNI: by 2 to 6 times for a few rows."""

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        zero_points = torch.zeros(len(scales), dtype=torch.int64)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*quantized tensor creation functions")
            weight = torch._make_per_channel_quantized_tensor(values, scales, zero_points, 0)
        self._weight_future = _packing_executor.submit(torch.ops.quantized.linear_prepack, weight)

    def __call__(self, x: Tensor) -> Tensor:
        """Return `round(x) @ weight.T` for contiguous `x` in [-127, 127]."""
        return torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32(
            x, 1.0, ZERO_POINT, self._weight_future.result()
        )


@functools.cache
def select_matmul_class() -> type[OnednnMatmul | FbgemmMatmul]:
    """Return the faster backend for this CPU. Both compute the same integer sums."""
    # Older PyTorch versions report only AVX-512 VNNI.
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    has_vnni = capabilities.get("avx_vnni") or torch.cpu._is_vnni_supported()
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    return FbgemmMatmul if has_fbgemm and not has_vnni else OnednnMatmul
