"""All of an engine's scheduling policy. It handles only queues, row counts and times.

- Live work runs first. Queues with work of the same kind take turns.
- Files get `FILE_TIME_FRACTION` of the time even when live work could use all of it.
- While a live session is open, only one file step is in flight, and its row budget is what the
  device can run within the deadline. A live step therefore waits for at most one short file step.
- Short files run before long ones, which get `LONG_FILE_TIME_FRACTION` of the files' time.
- Files of one class take turns at starting chunks.
"""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol
from weakref import WeakKeyDictionary

from cuda_cache.recovery import OutOfDeviceMemoryError
from models.batching.allocation_queue import AllocationQueue
from models.batching.batch_queue import BatchItem, BatchQueue
from models.batching.traffic_class import TrafficClass
from models.types import SAMPLE_RATE

log = logging.getLogger(__name__)

LIVE, SHORT_FILE, LONG_FILE = TrafficClass.LIVE, TrafficClass.SHORT_FILE, TrafficClass.LONG_FILE

MAX_STEPS_IN_FLIGHT = 6  # keeps the device busy, but new live work waits behind all of them
FILE_TIME_FRACTION = 0.2
LONG_FILE_TIME_FRACTION = 0.5
MAX_SHORT_FILE_SAMPLES = 15 * SAMPLE_RATE  # the first chunk of a split file is always longer
MAX_SHORT_FILE_BURST_SECONDS = 10.0  # for which short files may run without a step of long ones
MAX_ALLOCATION_BYPASSES = 4  # grants to higher classes, before a waiting class has its turn
# A batch that is launched behind another from its queue cannot include the items that arrive in
# the meantime. That adds latency, so it must fill at least this fraction of the stage.
MIN_PIPELINED_BATCH_FRACTION = 1 / 8
OUT_OF_MEMORY_BACKOFF_SECONDS = 0.2
OUT_OF_MEMORY_TIMEOUT_SECONDS = 60
MAX_PREFETCH_CHUNKS = 48


def get_prefetch_limit(max_concurrent_file_chunks: int) -> int:
    """Return how many chunks of one file a front end may have outstanding."""
    return min(MAX_PREFETCH_CHUNKS, max_concurrent_file_chunks)


class WaitingFile(Protocol):
    @property
    def has_waiting_chunks(self) -> bool: ...

    @property
    def traffic_class(self) -> TrafficClass:
        """The class of the next chunk."""

    def start_next_chunk(self) -> None:
        """Start one chunk, which counts in `FileQueue.running_counts` until it ends."""


@dataclass(kw_only=True)
class FileQueue:
    """The files with chunks that wait for one model."""

    max_running_chunks: int
    running_counts: Counter[TrafficClass] = field(default_factory=Counter)
    waiting: dict[TrafficClass, deque[WaitingFile]] = field(
        default_factory=lambda: defaultdict(deque)
    )

    def add(self, file: WaitingFile) -> None:
        self.waiting[file.traffic_class].append(file)


@dataclass(frozen=True, kw_only=True, eq=False)
class ScheduledBatch:
    queue: BatchQueue
    items: list[BatchItem]
    traffic_class: TrafficClass  # whose turn it is; an iterative step also has other items
    has_deadline: bool  # if true, report its device time to `update_row_budget`
    scheduled_at: float


class Scheduler:
    """Decides what starts next. `StepExecutor` runs the batches and reports their outcomes."""

    def __init__(
        self,
        *,
        batch_queues: Iterable[BatchQueue],
        allocation_queues: Iterable[AllocationQueue] = (),
        file_queues: Iterable[FileQueue] = (),
        file_step_deadline_seconds: float,
    ) -> None:
        batch_queues = list(batch_queues)
        self._rotations = {traffic_class: deque(batch_queues) for traffic_class in TrafficClass}
        self._bypass_counts = {queue: Counter[TrafficClass]() for queue in allocation_queues}
        self._file_queues = list(file_queues)
        self._deadline_seconds = file_step_deadline_seconds
        # Until a queue's first measurement, its file batches have one item.
        self._row_budgets = dict.fromkeys(batch_queues, 0)
        self._backoff_until = dict.fromkeys(batch_queues, 0.0)
        self._out_of_memory_since: WeakKeyDictionary[BatchItem, float] = WeakKeyDictionary()
        self._files_due_at = 0.0
        self._short_file_credit_seconds = MAX_SHORT_FILE_BURST_SECONDS  # a token bucket

    def admit_waiting_work(self) -> bool:
        """Start file chunks and grant pool rows up to capacity. Return True on any progress."""
        admitted_count = sum(map(_start_file_chunks, self._file_queues))
        for queue, bypass_counts in self._bypass_counts.items():
            admitted_count += _grant_allocations(queue, bypass_counts)
        return admitted_count > 0

    def schedule(
        self, now: float, in_flight: Sequence[ScheduledBatch], has_live_sessions: bool
    ) -> ScheduledBatch | None:
        """Dequeue the next batch, or return None if nothing should be launched now.

        The batch has no items if all of the dequeued ones were cancelled.
        """
        if len(in_flight) >= MAX_STEPS_IN_FLIGHT:
            return None
        for traffic_class in self._get_class_order(now, in_flight, has_live_sessions):
            rotation = self._rotations[traffic_class]
            for _ in range(len(rotation)):
                rotation.rotate(-1)
                queue = rotation[-1]
                if _is_ready(queue, traffic_class, in_flight) and now >= self._backoff_until[queue]:
                    return self._dequeue_batch(queue, traffic_class, has_live_sessions, now)
        return None

    def shrink_batch(
        self, batch: ScheduledBatch, error: Exception, now: float
    ) -> ScheduledBatch | None:
        """Handle a failed launch by requeueing half of `batch`, and return the other half.

        A single live item that is out of memory is requeued too, until a timeout, because its
        client cannot resend the audio. For any other single item, return None: the caller must
        fail it.
        """
        items, keep_count = batch.items, len(batch.items) // 2
        if isinstance(error, OutOfDeviceMemoryError):
            self._record_out_of_memory(batch, error, now)
            if keep_count == 0 and self._may_wait_for_memory(items[0], now):
                self._backoff_until[batch.queue] = now + OUT_OF_MEMORY_BACKOFF_SECONDS
                batch.queue.add(items[0])  # last, because smaller items may still fit
                return replace(batch, items=[])
        if keep_count == 0:
            return None
        for item in reversed(items[keep_count:]):
            batch.queue.waiting[item.traffic_class].high_priority.appendleft(item)
        return replace(batch, items=items[:keep_count])

    def on_batch_finished(self, batch: ScheduledBatch, now: float) -> None:
        if self._out_of_memory_since:
            for item in batch.items:
                self._out_of_memory_since.pop(item, None)
        if batch.traffic_class is not LIVE:
            self._charge_file_time(batch.traffic_class, now - batch.scheduled_at, now)

    def update_row_budget(self, batch: ScheduledBatch, device_seconds: float) -> None:
        """Scale the queue's row budget so that its next file step takes about the deadline."""
        row_count = sum(item.row_count for item in batch.items)
        estimate = int(row_count * self._deadline_seconds / device_seconds)
        if device_seconds <= self._deadline_seconds:
            # Fixed overhead dominates a small batch, so its estimate is only a lower bound.
            estimate = max(estimate, self._row_budgets[batch.queue])
        self._row_budgets[batch.queue] = estimate

    def _record_out_of_memory(self, batch: ScheduledBatch, error: Exception, now: float) -> None:
        live_items = [item for item in batch.items if item.traffic_class is LIVE]
        if live_items and not self._out_of_memory_since:
            log.warning("Live streams are short of memory in %s: %s", batch.queue.name, error)
        for item in live_items:
            self._out_of_memory_since.setdefault(item, now)

    def _may_wait_for_memory(self, item: BatchItem, now: float) -> bool:
        since = self._out_of_memory_since.get(item)
        return since is not None and now - since < OUT_OF_MEMORY_TIMEOUT_SECONDS

    def _charge_file_time(self, traffic_class: TrafficClass, seconds: float, now: float) -> None:
        self._files_due_at = now + seconds * (1 - FILE_TIME_FRACTION) / FILE_TIME_FRACTION
        credit = self._short_file_credit_seconds
        if traffic_class is SHORT_FILE:
            credit -= seconds
        else:
            credit += seconds * (1 - LONG_FILE_TIME_FRACTION) / LONG_FILE_TIME_FRACTION
        self._short_file_credit_seconds = min(max(credit, 0), MAX_SHORT_FILE_BURST_SECONDS)

    def _get_class_order(
        self, now: float, in_flight: Sequence[ScheduledBatch], has_live_sessions: bool
    ) -> tuple[TrafficClass, ...]:
        has_credit = self._short_file_credit_seconds > 0
        files = (SHORT_FILE, LONG_FILE) if has_credit else (LONG_FILE, SHORT_FILE)
        if any(batch.traffic_class is not LIVE for batch in in_flight):
            return (LIVE,) if has_live_sessions else (LIVE, *files)
        return (*files, LIVE) if now >= self._files_due_at else (LIVE, *files)

    def _dequeue_batch(
        self, queue: BatchQueue, traffic_class: TrafficClass, has_live_sessions: bool, now: float
    ) -> ScheduledBatch:
        # An iterative step costs almost the same for any row count, so it takes every item.
        has_deadline = has_live_sessions and traffic_class is not LIVE and not queue.is_iterative
        sources = queue.waiting.values() if queue.is_iterative else [queue.waiting[traffic_class]]
        max_rows = min(queue.capacity, self._row_budgets[queue]) if has_deadline else queue.capacity
        fifos = [fifo for source in sources for fifo in (source.high_priority, source.normal)]
        return ScheduledBatch(
            queue=queue,
            items=_dequeue_items(fifos, max_rows, queue.max_items),
            traffic_class=traffic_class,
            has_deadline=has_deadline,
            scheduled_at=now,
        )


def _is_ready(
    queue: BatchQueue, traffic_class: TrafficClass, in_flight: Sequence[ScheduledBatch]
) -> bool:
    waiting = queue.waiting[traffic_class]
    items = waiting.normal or waiting.high_priority
    if not items:
        return False
    in_flight_classes = [batch.traffic_class for batch in in_flight if batch.queue is queue]
    if not in_flight_classes:
        return True
    # Overlapping steps would split an iterative queue into two half-sized batches permanently.
    if len(in_flight_classes) > 1 or queue.is_iterative:
        return False
    if in_flight_classes[0] is not traffic_class:
        return True  # otherwise the other class's full batches could follow each other forever
    estimated_rows = len(items) * items[0].row_count
    is_full = len(items) >= queue.max_items
    return is_full or estimated_rows >= MIN_PIPELINED_BATCH_FRACTION * queue.capacity


def _dequeue_items(
    fifos: Iterable[deque[BatchItem]], max_rows: int, max_items: int
) -> list[BatchItem]:
    """Pop items in order, within both limits. The first is taken even if it exceeds `max_rows`."""
    items: list[BatchItem] = []
    remaining_rows = max_rows
    for fifo in fifos:
        while (
            fifo and len(items) < max_items and (fifo[0].row_count <= remaining_rows or not items)
        ):
            item = fifo.popleft()
            if not item.lease.is_released:
                items.append(item)
                remaining_rows -= item.row_count
    return items


def _start_file_chunks(queue: FileQueue) -> int:
    """Start one chunk of each file in turn, and return how many were started."""
    started_count = 0
    while files := _select_waiting_files(queue):
        file = files.popleft()
        if file.has_waiting_chunks:  # a file that was closed has none
            file.start_next_chunk()
            started_count += 1
        if file.has_waiting_chunks:
            queue.add(file)
    return started_count


def _select_waiting_files(queue: FileQueue) -> deque[WaitingFile] | None:
    """Return the files whose class may start a chunk.

    Long files get half of the running chunks while short files wait, and otherwise all but one, so
    that a short file can start at once.
    """
    short_files, long_files = queue.waiting[SHORT_FILE], queue.waiting[LONG_FILE]
    limit = queue.max_running_chunks
    if not (short_files or long_files) or queue.running_counts.total() >= limit:
        return None
    long_limit = max(1, limit // 2 if short_files else limit - 1)
    has_long_turn = long_files and queue.running_counts[LONG_FILE] < long_limit
    return long_files if has_long_turn else short_files


def _grant_allocations(queue: AllocationQueue, bypass_counts: Counter[TrafficClass]) -> int:
    """Grant requests by class and then in FIFO order, and return how many were dequeued.

    A request that does not fit blocks the others, so that small ones cannot starve it.
    """
    granted_count = 0
    while waiting_classes := [key for key, fifo in queue.waiting.items() if fifo]:
        overdue = (key for key in waiting_classes if bypass_counts[key] >= MAX_ALLOCATION_BYPASSES)
        selected = next(overdue, waiting_classes[0])
        if not queue.try_grant(queue.waiting[selected][0]):
            break
        queue.waiting[selected].popleft()
        granted_count += 1
        bypass_counts[selected] = 0
        for key in waiting_classes:
            bypass_counts[key] += key > selected
    return granted_count
