"""The CUDA device: pinned copies, memory statistics, timing and graph capture."""

import contextlib
import logging
from collections.abc import Callable

import pynvml
import torch
from torch import Tensor

from cuda_cache.device import (
    AsyncOutput,
    Device,
    Graph,
    HostInput,
    LaunchFunction,
    Timer,
    copy_to_host_tensor,
)
from cuda_cache.recovery import is_out_of_memory

log = logging.getLogger(__name__)

MIN_COMPUTE_CAPABILITY = (8, 0)  # Ampere, the oldest generation that Triton supports


class DeviceNotFoundError(Exception):
    """The requested device does not exist or cannot be opened."""


class CudaGraphCapturer:
    def __init__(self, use_side_stream: bool) -> None:
        # cuBLAS keeps a workspace per stream, so one stream serves every recapture. PyTorch reuses
        # streams only within a priority, so graphs that run concurrently never share a stream.
        self._stream = torch.cuda.Stream(priority=-1 if use_side_stream else 0)
        self.stream_id = self._stream.cuda_stream
        self.reset_pool()

    def reset_pool(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # invalid once its last graph is deleted

    def use_stream(self) -> torch.cuda.StreamContext:
        return torch.cuda.stream(self._stream)

    def warm_up(self, launch: LaunchFunction) -> None:
        torch.cuda.synchronize()
        try:
            with self.use_stream():
                launch()
        finally:
            torch.cuda.synchronize()

    def capture(self, launch: LaunchFunction) -> Graph:
        # `torch.cuda.graph` would synchronize the device and empty the cache on every capture.
        graph = torch.cuda.CUDAGraph()
        with self.use_stream():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = launch()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # report the first error
                    graph.capture_end()
                raise
            graph.capture_end()
        return Graph(graph.replay, output)


class CudaTimer(Timer):
    """Times work on the current stream."""

    def __init__(self) -> None:
        self._start_event = torch.cuda.Event(enable_timing=True)
        self._stop_event = torch.cuda.Event(enable_timing=True)
        # CUDA creates an event at its first record, which could fail later on a full device.
        self.start()
        self.stop()

    def start(self) -> None:
        self._start_event.record()

    def stop(self) -> None:
        self._stop_event.record()

    def get_seconds(self) -> float:
        self._stop_event.synchronize()
        return self._start_event.elapsed_time(self._stop_event) / 1000


class CudaDevice(Device):
    supports_graphs = True
    headroom_bytes = 1 << 30  # for the CUDA context and the driver's memory per graph
    library_workspace_bytes = 128 << 20  # cuBLAS allocates its workspaces for each new stream

    def __init__(self, index: int = 0, dtype: torch.dtype | None = None) -> None:
        used_before_context = _get_used_bytes(index)
        torch.cuda.set_device(index)
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        self.torch_device = torch.device("cuda", index)
        self.dtype = dtype or (torch.bfloat16 if has_bfloat16 else torch.float16)
        self.name = torch.cuda.get_device_name(index)
        self.trim()
        self._initial_reserved_bytes = torch.cuda.memory_reserved()
        self._initial_free_bytes = self.get_free_bytes()
        self._context_bytes = max(0, _get_used_bytes(index) - used_before_context)

    def get_free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def get_reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved() - self._initial_reserved_bytes

    def get_driver_bytes(self) -> int:
        used_bytes = self._initial_free_bytes - self.get_free_bytes()
        untracked_bytes = max(0, used_bytes - self.get_reserved_bytes())
        # Anything beyond the headroom is attributed to other processes.
        return min(self._context_bytes + untracked_bytes, self.headroom_bytes)

    def measure_peak_bytes(self, function: Callable[[], object]) -> int:
        self.trim()
        torch.cuda.reset_peak_memory_stats()
        function()
        self.trim()
        return torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()

    def set_memory_limit(self, limit_bytes: int) -> None:
        fraction = (self._initial_reserved_bytes + limit_bytes) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, fraction))

    def trim(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def upload(self, source: HostInput, target: Tensor) -> None:
        pinned = torch.empty(target.shape, dtype=target.dtype, pin_memory=True)
        copy_to_host_tensor(source, pinned)
        target.copy_(pinned, non_blocking=True)

    def download(self, output: Tensor | None) -> AsyncOutput:
        try:
            host = None if output is None else output.to("cpu", non_blocking=True)
            copy_event = torch.cuda.Event()
            copy_event.record()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            # The step has updated device state and cannot be retried. A blocking copy needs
            # neither pinned memory nor an event.
            return AsyncOutput(None if output is None else output.cpu())
        return AsyncOutput(host, copy_event)

    def create_timer(self) -> CudaTimer:
        return CudaTimer()

    def create_capturer(self, use_side_stream: bool) -> CudaGraphCapturer:
        return CudaGraphCapturer(use_side_stream)


def _get_used_bytes(index: int) -> int:
    """Return the memory that all processes use, or 0 where NVML cannot report it, as on MIG."""
    try:
        return torch.cuda.device_memory_used(index)  # unlike `mem_get_info`, it creates no context
    except (pynvml.NVMLError, RuntimeError):
        return 0


def _warn_if_unsupported(index: int) -> None:
    """Triton may still compile the kernels for an older GPU, so it is not refused."""
    capability = torch.cuda.get_device_capability(index)
    if capability < MIN_COMPUTE_CAPABILITY:
        log.warning(
            "%s has compute capability %d.%d, but Triton supports only %d.%d (Ampere) and later. "
            "If Keel fails on it, use `--device cpu`.",
            torch.cuda.get_device_name(index),
            *capability,
            *MIN_COMPUTE_CAPABILITY,
        )


def open_device(name: str) -> Device:
    """Open the device `auto`, `cpu`, `cuda` or `cuda:N`."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return Device()
    index, device_count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= device_count:
        raise DeviceNotFoundError(
            f"no device {name}: PyTorch {torch.__version__} sees {device_count} CUDA GPUs"
        )
    try:
        _warn_if_unsupported(index)
        return CudaDevice(index)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise DeviceNotFoundError(f"cannot open cuda:{index}: {reason}") from error
