"""Runs Python's garbage collector in short, regular steps, because it pauses every stream.

The automatic collector is triggered by allocations minus deallocations. Under steady load that
stays near zero, so it would run rarely and then scan for tens of milliseconds.
"""

import gc
import sys

from server.process import freeze_gc

YOUNG_COLLECTION_INTERVAL_SECONDS = 0.05
HEAP_CHECK_INTERVAL_SECONDS = 10
FULL_COLLECTION_GROWTH_FACTOR = 3


class GcScheduler:
    def __init__(self) -> None:
        freeze_gc()
        gc.disable()
        self._baseline_block_count = sys.getallocatedblocks()
        self._next_young_collection = self._next_heap_check = 0.0

    def collect_if_due(self, now: float) -> None:
        if now >= self._next_young_collection:
            gc.collect(0)
            self._next_young_collection = now + YOUNG_COLLECTION_INTERVAL_SECONDS
        if now >= self._next_heap_check:
            # Sessions leave no reference cycles. This bounds the garbage from any other source.
            max_block_count = FULL_COLLECTION_GROWTH_FACTOR * self._baseline_block_count
            if sys.getallocatedblocks() > max_block_count:
                gc.collect()
                self._baseline_block_count = sys.getallocatedblocks()
            self._next_heap_check = now + HEAP_CHECK_INTERVAL_SECONDS
