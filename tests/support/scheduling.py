"""Queues and items without tensors, for tests of the scheduler and the step executor."""

from dataclasses import dataclass, field
from types import SimpleNamespace

from cuda_cache.lease import Lease
from models.batching.batch_queue import BatchQueue
from models.batching.traffic_class import TrafficClass


@dataclass(eq=False)
class FakeItem:
    row_count: int = 1
    traffic_class: TrafficClass = TrafficClass.LIVE
    lease: Lease = field(default_factory=Lease)
    results: list = field(default_factory=list)
    errors: list = field(default_factory=list)

    def on_result(self, result):
        self.results.append(result)

    def fail(self, error):
        self.errors.append(error)


def make_queue(items=(), capacity=16, launch=None, **options):
    queue = BatchQueue(SimpleNamespace(name="fake", capacity=capacity), launch, **options)
    for item in items:
        queue.add(item)
    return queue
