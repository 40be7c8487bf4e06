"""Continuous batching for sequential code.

A coroutine awaits a stage with its own rows. They wait in the stage's queue, run in one batch with
the rows of other coroutines, and the coroutine resumes with its part of the output. There is no
asyncio event loop: the engine's steps resume the coroutines.
"""

from collections.abc import Callable, Coroutine, Generator, Sequence
from itertools import accumulate, pairwise
from typing import Any, Generic, TypeVar

import numpy as np

from cuda_cache.lease import Lease
from cuda_cache.stage import Stage
from models.batching.allocation_queue import AllocationQueue, AllocationRequest
from models.batching.batch_queue import BatchQueue, InFlightBatch
from models.batching.isolation import fail_request
from models.batching.traffic_class import TrafficClass

T = TypeVar("T")
IntRows = Sequence[Sequence[int]]


class Task:
    """Drives one coroutine, and is the `BatchItem` of the stage that it currently awaits.

    Call `resume` to start it. `on_error` receives any exception that ends it.
    """

    def __init__(
        self,
        coroutine: Coroutine[Any, Any, None],
        *,
        on_error: Callable[[Exception], None],
        traffic_class: TrafficClass,
        high_priority: bool = False,
    ) -> None:
        self.lease = Lease()
        self.traffic_class = traffic_class
        self.high_priority = high_priority
        self.row_count = 0
        self.rows: IntRows = ()
        self.payload: Sequence[np.ndarray] = ()
        self._coroutine = coroutine
        self._on_error = on_error

    def resume(self, value: object = None) -> None:
        """Run the coroutine to its next `await`. The current `await` returns `value`."""
        if self.lease.is_released:
            return
        try:
            self._coroutine.send(value).enqueue(self)
        except StopIteration:
            self.lease.release()
        except Exception as error:
            fail_request(self.fail, error)

    on_result = resume

    def cancel(self) -> None:
        """Close the coroutine, so that its `with` blocks release their leases."""
        self.lease.release()
        if not self._coroutine.cr_running:  # type: ignore[attr-defined]
            self._coroutine.close()

    def fail(self, error: Exception) -> None:
        self.cancel()
        self._on_error(error)


class TaskAwaitable(Generic[T]):
    """Suspends the running task, and passes it to `enqueue`, which arranges for its `resume`."""

    def __init__(self, enqueue: Callable[[Task], None]) -> None:
        self.enqueue = enqueue

    def __await__(self) -> Generator["TaskAwaitable[T]", T, T]:
        return (yield self)


def allocate_rows(queue: AllocationQueue, lease: Lease, row_count: int) -> TaskAwaitable[int]:
    """Wait for `row_count` contiguous rows under `lease`, and return the index of the first."""

    def enqueue(task: Task) -> None:
        request = AllocationRequest(
            lease=lease,
            traffic_class=task.traffic_class,
            on_allocated=task.resume,
            on_error=task.fail,
            row_count=row_count,
        )
        queue.add(request)

    return TaskAwaitable(enqueue)


class AsyncStage:
    """A `Stage` that tasks can await."""

    def __init__(self, stage: Stage, *, is_iterative: bool, max_items: int | None) -> None:
        self._stage = stage
        self.queue: BatchQueue[Task] = BatchQueue(
            stage, self._launch, is_iterative=is_iterative, max_items=max_items
        )

    def __call__(
        self, rows: IntRows, payload: Sequence[np.ndarray] = ()
    ) -> TaskAwaitable[np.ndarray]:
        """Wait for the output of `rows`, which are this task's rows of the stage's last input.

        If the stage has two inputs, the concatenation of `payload` fills the first for those rows.
        """

        def enqueue(task: Task) -> None:
            task.rows, task.payload, task.row_count = rows, payload, len(rows)
            self.queue.add(task, task.high_priority)

        return TaskAwaitable(enqueue)

    def _launch(self, tasks: list[Task]) -> InFlightBatch:
        def unbatch(output: np.ndarray) -> list[np.ndarray]:
            output = output.copy()  # tasks may keep their slices, and pinned memory is limited
            offsets = accumulate([task.row_count for task in tasks], initial=0)
            return [output[start:stop] for start, stop in pairwise(offsets)]

        rows = np.array([row for task in tasks for row in task.rows])
        payload = [array for task in tasks for array in task.payload]
        return InFlightBatch(self._stage(payload, rows) if payload else self._stage(rows), unbatch)
