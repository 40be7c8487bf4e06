"""The resources that an engine gives to each model, and the base class that releases them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from cuda_cache.arena import CapacityRequest, Pool
from cuda_cache.memory import MemoryScope
from cuda_cache.stage import Stage
from models.batching.allocation_queue import AllocationQueue
from models.batching.batch_queue import BatchQueue, InFlightBatch, ItemT
from models.batching.coroutine_batching import AsyncStage
from models.config import DeviceProfile


@dataclass(kw_only=True)
class ModelContext:
    """One model's memory scope, and the queues from which the scheduler takes its work."""

    memory: MemoryScope
    profile: DeviceProfile
    stream_capacity: CapacityRequest  # the live streams that the engine should serve
    batch_queues: list[BatchQueue] = field(default_factory=list)
    allocation_queues: list[AllocationQueue] = field(default_factory=list)

    def add_batch_queue(
        self, stage: Stage, launch: Callable[[list[ItemT]], InFlightBatch]
    ) -> BatchQueue[ItemT]:
        """Add a queue whose batches `launch` assembles, for a model that batches by hand."""
        queue = BatchQueue(stage, launch)
        self.batch_queues.append(queue)
        return queue

    def add_async_stage(
        self, stage: Stage, *, is_iterative: bool = False, max_items: int | None = None
    ) -> AsyncStage:
        """Make `stage` awaitable by tasks. `BatchQueue` describes the options."""
        async_stage = AsyncStage(stage, is_iterative=is_iterative, max_items=max_items)
        self.batch_queues.append(async_stage.queue)
        return async_stage

    def add_allocation_queue(self, pool: Pool) -> AllocationQueue:
        """Add the queue in which streams and tasks wait for rows of `pool`."""
        queue = AllocationQueue(pool)
        self.allocation_queues.append(queue)
        return queue

    def close(self) -> None:
        while self.batch_queues:
            self.batch_queues.pop().close()
        self.allocation_queues.clear()
        self.memory.close()


class LoadedModel:
    """Any model in an engine: a speech recognizer, the VAD or an aligner."""

    def __init__(self, context: ModelContext) -> None:
        self.context = context

    def close(self) -> None:
        """Return all of the model's device memory. Its streams must be closed first."""
        context = self.context
        vars(self).clear()  # drops the weights, even if a caller still references the model
        self.context = context
        context.close()
