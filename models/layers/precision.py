"""Resolves the `precision` setting to the formats of one model on one device."""

import platform

import torch

from cuda_cache.device import Device
from models.config import Precision
from models.layers.int8 import is_int8_supported


class PrecisionError(Exception):
    """The device does not support the requested precision."""


def select_float_dtype(device: Device, precision: Precision, prefers_float16: bool) -> torch.dtype:
    """Return the dtype of activations, state and every weight that is not quantized."""
    if precision in ("fp32", "8"):
        return torch.float32
    dtype = torch.bfloat16 if precision == "16" and device.dtype == torch.float32 else device.dtype
    # Few CPUs have float16 matrix instructions.
    if prefers_float16 and dtype == torch.bfloat16 and device.torch_device.type != "cpu":
        return torch.float16
    return dtype


def should_use_int8(device: Device, precision: Precision, is_int8_validated: bool) -> bool:
    """Return whether linear layers are quantized. Raises PrecisionError if `8` is unsupported."""
    is_cpu = device.torch_device.type == "cpu"
    is_supported = is_cpu and is_int8_supported()
    if precision == "8" and not is_supported:
        device_name = platform.machine() if is_cpu else device.name
        raise PrecisionError(
            f"precision 8 requires an x86-64 CPU, not {device_name}: use auto, 16 or fp32"
        )
    return precision == "8" or (precision == "auto" and is_int8_validated and is_supported)
