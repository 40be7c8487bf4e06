"""A passive queue of the items that wait for one stage. The scheduler forms the batches."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from cuda_cache.device import AsyncOutput
from cuda_cache.lease import Lease
from cuda_cache.stage import Stage
from models.batching.traffic_class import TrafficClass


class BatchItem(Protocol):
    lease: Lease  # an item whose lease is released is dropped from its queue
    traffic_class: TrafficClass
    row_count: int  # the rows that it occupies in a batch

    def on_result(self, result: Any) -> None:
        """Receive this item's part of the batch's output."""

    def fail(self, error: Exception) -> None:
        """End the request that owns this item."""


ItemT = TypeVar("ItemT", bound=BatchItem)


@dataclass(frozen=True)
class InFlightBatch:
    """A launched batch. `unbatch` splits its output into one result per item, in order."""

    output: AsyncOutput
    unbatch: Callable[[np.ndarray], Iterable[Any]]


@dataclass(frozen=True, slots=True)
class WaitingItems(Generic[ItemT]):
    high_priority: deque[ItemT] = field(default_factory=deque)
    normal: deque[ItemT] = field(default_factory=deque)


class BatchQueue(Generic[ItemT]):
    """Items for `stage`, kept apart by traffic class, and within it by priority.

    `launch` starts a batch. It must leave the items unchanged, so that the scheduler can retry a
    failed launch with fewer of them. `is_iterative` declares that an item is enqueued again after
    each step, as in autoregressive decoding. `max_items` limits the items in a batch.
    """

    def __init__(
        self,
        stage: Stage,
        launch: Callable[[list[ItemT]], InFlightBatch],
        *,
        is_iterative: bool = False,
        max_items: int | None = None,
    ) -> None:
        self.name = stage.name
        self.capacity = stage.capacity  # in rows
        self.max_items = max_items or stage.capacity
        self.launch = launch
        self.is_iterative = is_iterative
        self.waiting: dict[TrafficClass, WaitingItems[ItemT]] = _create_waiting_items()

    def add(self, item: ItemT, high_priority: bool = False) -> None:
        """Enqueue `item`. Raises `ValueError` if it could not fit in a batch even alone."""
        if item.row_count > self.capacity:
            raise ValueError(
                f"Cannot enqueue row_count={item.row_count} for stage {self.name!r}: "
                f"capacity is {self.capacity}"
            )
        waiting = self.waiting[item.traffic_class]
        (waiting.high_priority if high_priority else waiting.normal).append(item)

    def close(self) -> None:
        """Drop the waiting items, and the reference to the model."""
        self.waiting = _create_waiting_items()
        del self.launch


def _create_waiting_items() -> dict[TrafficClass, WaitingItems[Any]]:
    return {traffic_class: WaitingItems() for traffic_class in TrafficClass}
