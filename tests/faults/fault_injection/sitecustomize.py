"""On a server's PYTHONPATH, this lets a test cause faults that no client can.

SIGUSR1 corrupts the engine's CUDA context, and SIGUSR2 toggles a limit of almost zero on its
allocator. INJECT_HOST_ERRORS enables the exceptions that `injection` describes.
"""

import os
import signal
import sys

import engine_errors
import frontend_errors
from injection import install_import_hook

_is_allocator_limited = False


def _corrupt_cuda_context(*_):
    torch = sys.modules["torch"]
    torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]


def _toggle_allocator_limit(*_):
    global _is_allocator_limited
    _is_allocator_limited = not _is_allocator_limited
    fraction = 1e-6 if _is_allocator_limited else 1.0
    sys.modules["torch"].cuda.set_per_process_memory_fraction(fraction)


signal.signal(signal.SIGUSR1, _corrupt_cuda_context)
signal.signal(signal.SIGUSR2, _toggle_allocator_limit)
if "INJECT_HOST_ERRORS" in os.environ:
    install_import_hook([*engine_errors.INJECTION_POINTS, *frontend_errors.INJECTION_POINTS])
