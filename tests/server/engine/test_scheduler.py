"""The scheduling policy, with simulated time and no tensors."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuda_cache.arena import FirstFitAllocator
from cuda_cache.lease import Lease
from cuda_cache.recovery import OutOfDeviceMemoryError
from models.batching.allocation_queue import AllocationQueue, AllocationRequest
from models.batching.traffic_class import TrafficClass
from server.engine.scheduler import (
    FILE_TIME_FRACTION,
    LIVE,
    LONG_FILE,
    LONG_FILE_TIME_FRACTION,
    MAX_ALLOCATION_BYPASSES,
    MAX_STEPS_IN_FLIGHT,
    OUT_OF_MEMORY_BACKOFF_SECONDS,
    OUT_OF_MEMORY_TIMEOUT_SECONDS,
    SHORT_FILE,
    FileQueue,
    Scheduler,
)
from tests.support.scheduling import FakeItem, make_queue

DEADLINE_SECONDS = 0.01
TRAFFIC_CLASSES = st.sampled_from(TrafficClass)


def make_scheduler(*batch_queues, deadline=DEADLINE_SECONDS, **other_queues):
    return Scheduler(batch_queues=batch_queues, file_step_deadline_seconds=deadline, **other_queues)


def make_file_items(count, row_count=1):
    return [FakeItem(row_count, LONG_FILE) for _ in range(count)]


def count_rows(batch):
    return sum(item.row_count for item in batch.items)


@given(
    queue_classes=st.lists(st.sets(TRAFFIC_CLASSES), min_size=1, max_size=6),
    file_step_seconds=st.floats(0.2, 2),
)
@settings(max_examples=30)
def test_each_class_gets_its_time_fraction_and_no_queue_starves(queue_classes, file_step_seconds):
    queues = [make_queue(FakeItem(1, key) for key in keys) for keys in queue_classes]
    scheduler, now, step_counts = make_scheduler(*queues), 0.0, defaultdict(Counter)
    while now < 2000 and (batch := scheduler.schedule(now, [], has_live_sessions=True)):
        step_counts[batch.traffic_class][batch.queue] += 1
        now += 1 if batch.traffic_class is LIVE else file_step_seconds
        scheduler.on_batch_finished(batch, now)
        batch.queue.add(*batch.items)

    expected = {(key, queue) for queue, keys in zip(queues, queue_classes) for key in keys}
    assert {(key, queue) for key, counts in step_counts.items() for queue in counts} == expected
    assert all(max(c.values()) - min(c.values()) <= 1 for c in step_counts.values())
    live_count, short_count, long_count = (step_counts[key].total() for key in TrafficClass)
    if live_count and short_count + long_count:
        file_fraction = (short_count + long_count) * file_step_seconds / now
        assert FILE_TIME_FRACTION / 2 < file_fraction < FILE_TIME_FRACTION + 0.01
    if short_count and long_count:
        long_fraction = long_count / (short_count + long_count)
        assert long_fraction == pytest.approx(LONG_FILE_TIME_FRACTION, abs=0.05)


def test_short_file_runs_all_of_its_steps_before_long_files_in_any_queue():
    queues = [make_queue(make_file_items(100)) for _ in range(3)]
    scheduler, item = make_scheduler(*queues), FakeItem(1, SHORT_FILE)
    for now, queue in enumerate(queues * 2):
        queue.add(item)
        batch = scheduler.schedule(now, [], has_live_sessions=False)
        assert batch.items == [item]
        scheduler.on_batch_finished(batch, now + 1)


def test_short_file_is_pipelined_behind_long_files_despite_its_small_batch():
    queue, item = make_queue(make_file_items(100)), FakeItem(1, SHORT_FILE)
    scheduler = make_scheduler(queue)
    long_batch = scheduler.schedule(0.0, [], has_live_sessions=False)
    queue.add(item)
    assert scheduler.schedule(0.0, [long_batch], has_live_sessions=False).items == [item]


@given(
    capacity=st.integers(1, 20),
    item_specs=st.lists(st.tuples(st.integers(1, 20), TRAFFIC_CLASSES, st.booleans())),
    max_items=st.none() | st.integers(1, 3),
    is_iterative=st.booleans(),
    has_live_sessions=st.booleans(),
    device_seconds=st.floats(1e-6, 1),
)
def test_batch_never_exceeds_its_stage_and_every_item_runs_once(
    capacity, item_specs, max_items, is_iterative, has_live_sessions, device_seconds
):
    queue = make_queue(capacity=capacity, max_items=max_items, is_iterative=is_iterative)
    scheduler, expected, actual = make_scheduler(queue), [], []
    for row_count, traffic_class, is_cancelled in item_specs:
        queue.add(item := FakeItem(min(row_count, capacity), traffic_class))
        if is_cancelled:
            item.lease.release()
        else:
            expected.append(item)

    while batch := scheduler.schedule(0.0, [], has_live_sessions):
        assert count_rows(batch) <= capacity
        assert len(batch.items) <= (max_items or capacity)
        actual += batch.items
        if batch.has_deadline:
            scheduler.update_row_budget(batch, device_seconds)
    assert Counter(actual) == Counter(expected)
    for traffic_class in TrafficClass:
        in_order = [
            [item for item in items if item.traffic_class is traffic_class]
            for items in (actual, expected)
        ]
        assert in_order[0] == in_order[1]


def test_queue_rejects_item_larger_than_its_stage():
    with pytest.raises(ValueError, match=r"row_count=17 .* capacity is 16"):
        make_queue([FakeItem(row_count=17)], capacity=16)


@given(overhead_seconds=st.floats(0, 0.005), row_seconds=st.floats(2e-5, 0.002))
def test_file_step_converges_to_the_deadline_while_live_sessions_are_open(
    overhead_seconds, row_seconds
):
    queue = make_queue(capacity=1000)
    scheduler = make_scheduler(queue)
    for item in make_file_items(6000):
        queue.add(item)
    for _ in range(12):
        batch = scheduler.schedule(0.0, [], has_live_sessions=True)
        step_seconds = overhead_seconds + row_seconds * count_rows(batch)
        assert step_seconds <= DEADLINE_SECONDS * 1.0001
        scheduler.update_row_budget(batch, step_seconds)
    assert step_seconds >= DEADLINE_SECONDS / 2


def test_row_budget_shrinks_after_missed_deadline_but_not_after_small_batch():
    queue = make_queue(make_file_items(100), capacity=64)
    scheduler = make_scheduler(queue)

    def run_step(device_seconds):
        batch = scheduler.schedule(0.0, [], has_live_sessions=True)
        scheduler.update_row_budget(batch, device_seconds)
        return count_rows(batch)

    fractions_of_deadline = [1 / 16, 2, 100, 1, 1]
    assert [run_step(DEADLINE_SECONDS * f) for f in fractions_of_deadline] == [1, 16, 8, 1, 1]

    queue.waiting[LONG_FILE].normal.clear()
    for device_seconds in (DEADLINE_SECONDS / 8, DEADLINE_SECONDS):
        queue.add(*make_file_items(1))
        run_step(device_seconds)
    queue.waiting[LONG_FILE].normal.extend(make_file_items(20))
    assert run_step(DEADLINE_SECONDS) == 8


@pytest.mark.parametrize(("has_live_sessions", "expected"), [(True, [1]), (False, [16, 16])])
def test_file_steps_are_full_and_pipelined_only_without_live_sessions(has_live_sessions, expected):
    scheduler, in_flight = make_scheduler(make_queue(make_file_items(100))), []
    while batch := scheduler.schedule(0.0, in_flight, has_live_sessions):
        in_flight.append(batch)
    assert [count_rows(batch) for batch in in_flight] == expected


def test_steps_in_flight_are_limited():
    scheduler, in_flight = make_scheduler(*(make_queue([FakeItem()]) for _ in range(20))), []
    while batch := scheduler.schedule(0.0, in_flight, has_live_sessions=True):
        in_flight.append(batch)
    assert len(in_flight) == MAX_STEPS_IN_FLIGHT


def test_batch_is_pipelined_behind_its_own_queue_only_if_it_is_large():
    queue = make_queue([FakeItem()])
    scheduler = make_scheduler(queue)
    first = scheduler.schedule(0.0, [], True)
    queue.add(FakeItem())
    assert scheduler.schedule(0.0, [first], True) is None
    queue.add(FakeItem())
    second = scheduler.schedule(0.0, [first], True)
    assert len(second.items) == 2
    queue.add(FakeItem(row_count=16))
    assert scheduler.schedule(0.0, [first, second], True) is None
    assert count_rows(scheduler.schedule(0.0, [second], True)) == 16


def test_iterative_queue_batches_live_and_file_items_together_one_step_at_a_time():
    [file_item], live_item, high_priority_item = make_file_items(1), FakeItem(), FakeItem()
    queue = make_queue([file_item, live_item], is_iterative=True)
    queue.add(high_priority_item, high_priority=True)
    scheduler = make_scheduler(queue)
    batch = scheduler.schedule(0.0, [], True)
    assert batch.items == [high_priority_item, live_item, file_item]
    queue.add(FakeItem(row_count=16))
    assert scheduler.schedule(0.0, [batch], True) is None


def fail_next_batch(scheduler, now):
    batch = scheduler.schedule(now, [], has_live_sessions=True)
    return scheduler.shrink_batch(batch, OutOfDeviceMemoryError(), now)


def test_live_item_that_is_out_of_memory_is_retried_after_backoff_behind_the_others():
    failing_item, other_item = FakeItem(), FakeItem()
    scheduler = make_scheduler(make_queue([failing_item, other_item], capacity=1))
    assert fail_next_batch(scheduler, now=0.0).items == []
    assert scheduler.schedule(OUT_OF_MEMORY_BACKOFF_SECONDS / 2, [], True) is None
    for item in (other_item, failing_item):
        assert scheduler.schedule(OUT_OF_MEMORY_BACKOFF_SECONDS, [], True).items == [item]


def test_live_item_that_stays_out_of_memory_is_logged_once_and_fails_at_the_timeout(caplog):
    scheduler = make_scheduler(make_queue([FakeItem()]))
    assert fail_next_batch(scheduler, now=0.0)
    assert fail_next_batch(scheduler, now=OUT_OF_MEMORY_TIMEOUT_SECONDS - 1)
    assert fail_next_batch(scheduler, now=OUT_OF_MEMORY_TIMEOUT_SECONDS) is None
    assert caplog.text.count("short of memory") == 1


def test_successful_step_resets_the_out_of_memory_timeout():
    queue = make_queue([item := FakeItem()])
    scheduler = make_scheduler(queue)
    fail_next_batch(scheduler, now=0.0)
    scheduler.on_batch_finished(scheduler.schedule(1.0, [], True), now=2.0)
    queue.add(item)
    assert fail_next_batch(scheduler, now=OUT_OF_MEMORY_TIMEOUT_SECONDS + 1)


class FakePool:
    name = "fake"

    def __init__(self, capacity):
        self.capacity, self._allocator = capacity, FirstFitAllocator(0, capacity)

    def allocate_rows(self, lease, row_count):
        first_row = self._allocator.allocate(row_count)
        if first_row is not None:
            lease.add_cleanup(lambda: self._allocator.free(first_row, row_count))
        return first_row


def grant_requests(request_specs):
    """Grant (row_count, traffic_class, is_cancelled) requests, and return the indices in order."""
    queue, leases, granted = AllocationQueue(FakePool(4)), [], []
    scheduler = make_scheduler(allocation_queues=[queue])
    for index, (row_count, traffic_class, is_cancelled) in enumerate(request_specs):
        leases.append(Lease())
        request = AllocationRequest(
            lease=leases[index],
            traffic_class=traffic_class,
            on_allocated=lambda _, index=index: granted.append(index),
            on_error=pytest.fail,
            row_count=row_count,
        )
        queue.add(request)
        if is_cancelled:
            leases[index].release()
    while scheduler.admit_waiting_work():
        for index in granted:
            leases[index].release()
    return granted


@given(st.lists(st.tuples(st.integers(1, 4), TRAFFIC_CLASSES, st.booleans())))
def test_every_allocation_is_granted_once_in_fifo_order_within_its_class(request_specs):
    granted = grant_requests(request_specs)
    for traffic_class in TrafficClass:
        expected = [i for i, spec in enumerate(request_specs) if spec[1:] == (traffic_class, False)]
        assert [i for i in granted if request_specs[i][1] is traffic_class] == expected


def test_live_allocations_go_first_but_do_not_starve_files():
    granted = grant_requests([(4, LONG_FILE, False)] * 2 + [(1, LIVE, False)] * 20)
    assert granted.index(0) == MAX_ALLOCATION_BYPASSES
    assert granted.index(1) == 2 * MAX_ALLOCATION_BYPASSES + 1


@dataclass
class FakeFile:
    name: str
    chunk_count: int
    queue: FileQueue
    start_order: list
    traffic_class: TrafficClass = LONG_FILE

    @property
    def has_waiting_chunks(self):
        return self.chunk_count > 0

    def start_next_chunk(self):
        self.chunk_count -= 1
        self.queue.running_counts[self.traffic_class] += 1
        self.start_order.append(self.name)


def test_long_files_take_turns_and_leave_one_running_chunk_for_a_short_file():
    queue, start_order = FileQueue(max_running_chunks=4), []
    for name, chunk_count in {"first": 4, "closed": 0, "second": 2}.items():
        queue.add(FakeFile(name, chunk_count, queue, start_order))
    scheduler = make_scheduler(file_queues=[queue])
    assert scheduler.admit_waiting_work()
    assert not scheduler.admit_waiting_work()
    queue.add(FakeFile("short", 1, queue, start_order, SHORT_FILE))
    assert scheduler.admit_waiting_work()
    assert start_order == ["first", "second", "first", "short"]
    queue.running_counts.clear()
    assert scheduler.admit_waiting_work()
    assert start_order[4:] == ["second", "first", "first"]


@pytest.mark.parametrize(("limit", "expected_counts"), [(8, [4, 4]), (1, [0, 1])])
def test_short_and_long_files_share_the_running_chunks_when_both_wait(limit, expected_counts):
    queue = FileQueue(max_running_chunks=limit)
    for traffic_class in (SHORT_FILE, LONG_FILE) * 10:
        queue.add(FakeFile("file", 1, queue, [], traffic_class))
    make_scheduler(file_queues=[queue]).admit_waiting_work()
    assert [queue.running_counts[key] for key in (SHORT_FILE, LONG_FILE)] == expected_counts
