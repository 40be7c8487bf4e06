"""Device memory that is kept from other processes, so that stages without graphs can still run."""

from cuda_cache.device import Device
from cuda_cache.recovery import is_out_of_memory

RESERVE_STEPS = 8  # if the whole reserve does not fit, it shrinks in this many equal steps


class WorkspaceReserve:
    def __init__(self, device: Device) -> None:
        self.size_bytes = 0
        self._device = device
        self._block: object | None = None
        self._requested_bytes = 0

    def resize(self, size_bytes: int) -> None:
        """Hold `size_bytes`, or as much of it as fits. Repeating a size does nothing."""
        if size_bytes == self._requested_bytes:
            return
        self.release()
        self._device.trim()
        self._requested_bytes = size_bytes
        if size_bytes:
            self._allocate_up_to(size_bytes)

    def release(self) -> None:
        """Return the memory to the allocator's cache, from which an eager step allocates."""
        self._block, self.size_bytes, self._requested_bytes = None, 0, 0

    def _allocate_up_to(self, max_bytes: int) -> None:
        for step in range(RESERVE_STEPS, 0, -1):
            size_bytes = max_bytes * step // RESERVE_STEPS
            try:
                self._block, self.size_bytes = self._device.allocate_block(size_bytes), size_bytes
                return
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
