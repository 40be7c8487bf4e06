"""Classifies device errors, and retries after an allocation failure."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_OOM_PATTERNS = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
# cuBLAS and cuDNN return these codes when a device is full, but also for other faults.
_AMBIGUOUS_PATTERNS = ("_INTERNAL_ERROR", "CUBLAS_STATUS_NOT_INITIALIZED")
FULL_DEVICE_FREE_BYTES = 512 << 20


class OutOfDeviceMemoryError(Exception):
    """An allocation failed again after a trim. The device is still usable."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    message = str(error) if isinstance(error, RuntimeError) else ""
    if any(pattern in message for pattern in _AMBIGUOUS_PATTERNS):
        return torch.cuda.is_initialized() and torch.cuda.mem_get_info()[0] < FULL_DEVICE_FREE_BYTES
    return any(pattern in message for pattern in _OOM_PATTERNS)


def raise_if_device_failed() -> None:
    """Raise the error that corrupted the CUDA context, if any. Every later call returns it."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class OutOfMemoryRetry:
    """Calls `trim` after an allocation failure, and retries once."""

    def __init__(self, trim: Callable[[], None]) -> None:
        self._trim = trim
        self.trim_count = 0
        self.retry_count = 0

    def run(self, function: Callable[[], T]) -> T:
        """Call the idempotent `function`. A second failure raises `OutOfDeviceMemoryError`."""
        for is_retry in (False, True):
            if is_retry:
                self.retry_count += 1
            try:
                return function()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                reason = str(error).partition("\n")[0]
            # Trim outside the `except` block, where the traceback no longer references tensors.
            self.trim_count += 1
            self._trim()
        raise OutOfDeviceMemoryError(reason)
