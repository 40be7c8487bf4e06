"""The device interface of the memory layer, with its CPU implementation."""

import ctypes
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import psutil
import torch
from torch import Tensor

LaunchFunction = Callable[[], Tensor | None]
HostInput = np.ndarray | list[np.ndarray]  # the arrays of a list are flattened and concatenated


class AsyncOutput:
    """A stage's output, whose copy to the host may still be in progress."""

    def __init__(self, host: Tensor | None, copy_event: torch.cuda.Event | None = None) -> None:
        self._host = host
        self._copy_event = copy_event

    def is_ready(self) -> bool:
        return self._copy_event is None or self._copy_event.query()

    def wait(self) -> np.ndarray:
        """Block until the copy is complete. A stage without output gives an empty array."""
        if self._copy_event is not None:
            self._copy_event.synchronize()
        return np.empty(0) if self._host is None else self._host.numpy()


class Timer:
    """Measures the device time of the work that is launched between `start` and `stop`."""

    def start(self) -> None:
        self._start_time = time.perf_counter()

    def stop(self) -> None:
        self._stop_time = time.perf_counter()

    def get_seconds(self) -> float:
        """Block until the work has finished, and return its duration."""
        return self._stop_time - self._start_time


@dataclass(frozen=True)
class Graph:
    replay: Callable[[], None]
    output: Tensor | None  # every replay overwrites it


class GraphCapturer(Protocol):
    """Captures the graphs of one `GraphGroup` on one stream, into one memory pool."""

    stream_id: int

    def warm_up(self, launch: LaunchFunction) -> None:
        """Run `launch` eagerly on the capture stream, so that libraries can initialise."""

    def capture(self, launch: LaunchFunction) -> Graph: ...

    def use_stream(self) -> AbstractContextManager[object]:
        """Return a context in which work is launched on the capture stream."""

    def reset_pool(self) -> None:
        """Start a new memory pool. Every graph of the previous pool must have been deleted."""


class Device:
    """The CPU, which has no graphs and runs every launch synchronously."""

    supports_graphs = False
    headroom_bytes = 0  # part of the budget that the allocator must leave unused
    library_workspace_bytes = 0  # what an eager step may need beyond its measured peak

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.torch_device = torch.device("cpu")
        self.dtype = dtype
        self.name = "CPU"
        self._process = psutil.Process()
        self._initial_rss = self._process.memory_info().rss

    def get_free_bytes(self) -> int:
        return psutil.virtual_memory().available

    def get_reserved_bytes(self) -> int:
        """Return the memory that the allocator has reserved, whether in use or cached."""
        return max(0, self._process.memory_info().rss - self._initial_rss)

    def get_driver_bytes(self) -> int:
        """Return the memory of the context, kernels and graphs, which the allocator cannot see."""
        return 0

    def measure_peak_bytes(self, function: Callable[[], object]) -> int:
        """Call `function`, and return the temporary memory that it needed."""
        initial_bytes = self.get_reserved_bytes()
        function()
        return max(0, self.get_reserved_bytes() - initial_bytes)

    def set_memory_limit(self, limit_bytes: int) -> None:
        """Make allocations fail beyond `limit_bytes` of reserved memory. A CPU has no limit."""

    def allocate_block(self, size_bytes: int) -> object:
        """Return an object that holds `size_bytes` of device memory."""
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.torch_device)

    def trim(self) -> None:
        """Wait for launched work, and return cached memory to the system."""
        if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
            malloc_trim(0)

    def upload(self, source: HostInput, target: Tensor) -> None:
        """Start to copy `source` into `target`, which has the same number of elements."""
        copy_to_host_tensor(source, target)

    def download(self, output: Tensor | None) -> AsyncOutput:
        """Start to copy `output` to the host."""
        return AsyncOutput(output)

    def create_timer(self) -> Timer:
        return Timer()

    def create_capturer(self, use_side_stream: bool) -> GraphCapturer:
        raise NotImplementedError(f"Device {self.name!r} does not support graphs")


def copy_to_host_tensor(source: HostInput, target: Tensor) -> None:
    arrays = source if isinstance(source, list) else [source]
    np.concatenate(arrays, axis=None, out=target.numpy().ravel())
