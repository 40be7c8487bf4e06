"""A passive queue of requests for the rows of one pool. The scheduler grants them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from cuda_cache.arena import Pool
from cuda_cache.lease import Lease
from models.batching.isolation import fail_request
from models.batching.traffic_class import TrafficClass


@dataclass(frozen=True, kw_only=True, slots=True)
class AllocationRequest:
    lease: Lease  # owns the rows; releasing it earlier cancels the request
    traffic_class: TrafficClass
    on_allocated: Callable[[int], None]  # receives the index of the first row
    on_error: Callable[[Exception], None]  # receives an exception from `on_allocated`
    row_count: int = 1


class AllocationQueue:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.waiting = {traffic_class: deque[AllocationRequest]() for traffic_class in TrafficClass}

    def add(self, request: AllocationRequest) -> None:
        """Enqueue `request`. Raises `ValueError` if even an empty pool could not satisfy it."""
        if request.row_count > self.pool.capacity:
            raise ValueError(
                f"Cannot allocate row_count={request.row_count} from pool {self.pool.name!r}: "
                f"capacity is {self.pool.capacity}"
            )
        self.waiting[request.traffic_class].append(request)

    def try_grant(self, request: AllocationRequest) -> bool:
        """Allocate the rows of `request` and notify it. Return False if it must keep waiting."""
        if request.lease.is_released:
            return True
        first_row = self.pool.allocate_rows(request.lease, request.row_count)
        if first_row is None:
            return False
        try:
            request.on_allocated(first_row)
        except Exception as error:
            fail_request(request.on_error, error)
        return True
