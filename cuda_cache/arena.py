"""Pools of preallocated tensors, whose rows are allocated to streams and jobs.

The first rows of a pool are scratch rows. Batch padding is all zeros, so it indexes them.
Rows are not cleared between owners: an owner starts at position 0 and reads only what it wrote.
"""

import bisect
import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cuda_cache.device import Device
from cuda_cache.in_flight import InFlightSteps
from cuda_cache.lease import Lease

ROWS = -1  # in a `TensorSpec` shape, the axis whose size is the number of rows


@dataclass(frozen=True)
class TensorSpec:
    """The shape and dtype of a tensor whose `ROWS` axis is sized later."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def get_bytes(self, row_count: int) -> int:
        return math.prod(self._get_shape(row_count)) * self.dtype.itemsize

    def create_zeros(self, row_count: int, device: torch.device) -> Tensor:
        return torch.zeros(self._get_shape(row_count), dtype=self.dtype, device=device)

    def _get_shape(self, row_count: int) -> list[int]:
        return [row_count if size == ROWS else size for size in self.shape]


@dataclass(frozen=True)
class CapacityRequest:
    """The rows that a pool requests from the memory plan, and the minimum that it needs."""

    requested: int
    minimum: int = 1

    def get_scaled_rows(self, fraction: float) -> int:
        return max(self.minimum, int(self.requested * fraction))


class FirstFitAllocator:
    """Allocates contiguous ranges of the integers from `start` to `start + size`."""

    def __init__(self, start: int, size: int) -> None:
        self._free_ranges = [(start, start + size)] if size else []  # sorted, and never adjacent
        self.free_count = size

    def allocate(self, count: int) -> int | None:
        """Return the start of a range of `count`, or None if no free range is long enough."""
        if count > self.free_count:
            return None
        for index, (start, stop) in enumerate(self._free_ranges):
            if stop - start < count:
                continue
            if stop - start == count:
                del self._free_ranges[index]
            else:
                self._free_ranges[index] = (start + count, stop)
            self.free_count -= count
            return start
        return None

    def free(self, start: int, count: int) -> None:
        """Return a range, and merge it with its free neighbours."""
        ranges, stop = self._free_ranges, start + count
        low = high = bisect.bisect(ranges, (start, stop))
        if low > 0 and ranges[low - 1][1] == start:
            low -= 1
            start = ranges[low][0]
        if high < len(ranges) and ranges[high][0] == stop:
            stop = ranges[high][1]
            high += 1
        ranges[low:high] = [(start, stop)]
        self.free_count += count


class Pool:
    """Named tensors that share one row index. `pool[name]` is the tensor of `specs[name]`.

    A new pool has only its scratch rows. The memory plan sets its capacity with `resize`.
    """

    def __init__(
        self,
        *,
        name: str,
        specs: dict[str, TensorSpec],
        request: CapacityRequest,
        scratch_rows: int,
        device: Device,
        in_flight: InFlightSteps,
    ) -> None:
        self.name = name
        self.specs = specs
        self.request = request
        self.scratch_rows = scratch_rows
        self._device = device
        self._in_flight = in_flight
        self._tensors: dict[str, Tensor] = {}
        self.resize(0)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    @property
    def rows_in_use(self) -> int:
        return self.capacity - self._allocator.free_count

    def get_bytes(self, capacity: int) -> int:
        """Return the size that the pool has with `capacity` rows besides its scratch rows."""
        return sum(spec.get_bytes(self.scratch_rows + capacity) for spec in self.specs.values())

    def resize(self, capacity: int) -> None:
        """Replace the tensors. The old ones are freed first, and a failure leaves none."""
        self.close()
        self._device.trim()
        self._tensors = {
            name: spec.create_zeros(self.scratch_rows + capacity, self._device.torch_device)
            for name, spec in self.specs.items()
        }
        self.capacity, self._allocator = capacity, FirstFitAllocator(self.scratch_rows, capacity)

    def allocate_rows(self, lease: Lease, row_count: int) -> int | None:
        """Return the first of `row_count` contiguous rows, or None if they are not free.

        The rows are freed when `lease` is released and the steps in flight then have finished.
        """
        first_row = self._allocator.allocate(row_count)
        if first_row is not None:
            free_rows = partial(self._allocator.free, first_row, row_count)
            lease.add_cleanup(partial(self._in_flight.call_when_finished, free_rows))
        return first_row

    def close(self) -> None:
        """Drop the tensors."""
        self._tensors = {}
        self.capacity, self._allocator = 0, FirstFitAllocator(self.scratch_rows, 0)
