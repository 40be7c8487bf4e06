from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cuda_cache.device import AsyncOutput, Device
from cuda_cache.memory import MemoryManager
from cuda_cache.recovery import OutOfDeviceMemoryError
from models.batching.batch_queue import InFlightBatch
from models.batching.traffic_class import TrafficClass
from server.engine.scheduler import Scheduler
from server.engine.step_executor import StepExecutor
from tests.support.scheduling import FakeItem, make_queue


def make_executor(*queues):
    scheduler = Scheduler(batch_queues=queues, file_step_deadline_seconds=1)
    return StepExecutor(scheduler, MemoryManager(Device()))


def launch_identity(items):
    """Launch a batch in which each item's result is the item itself."""
    return InFlightBatch(AsyncOutput(None), lambda output: items)


@given(
    item_specs=st.lists(st.tuples(st.integers(1, 8), st.sampled_from(TrafficClass))),
    max_rows=st.integers(1, 20),
    has_live_sessions=st.booleans(),
)
def test_out_of_memory_halves_batches_and_fails_only_files_that_never_fit(
    item_specs, max_rows, has_live_sessions
):
    def launch(items):
        if sum(item.row_count for item in items) > max_rows:
            raise OutOfDeviceMemoryError
        return launch_identity(items)

    items = [
        FakeItem(min(rows, max_rows) if traffic_class is TrafficClass.LIVE else rows, traffic_class)
        for rows, traffic_class in item_specs
    ]
    executor = make_executor(make_queue(items, launch=launch))
    while executor.step(has_live_sessions):
        pass
    for item in items:
        expected = ([item], 0) if item.row_count <= max_rows else ([], 1)
        assert (item.results, len(item.errors)) == expected


@given(
    st.lists(
        st.tuples(st.sampled_from(TrafficClass), st.sampled_from([None, None, "launch", "result"]))
    )
)
def test_host_exception_fails_only_the_item_that_caused_it(item_specs):
    error, items = KeyError("bug"), [FakeItem(1, traffic_class) for traffic_class, _ in item_specs]
    faults = {item: fault for item, (_, fault) in zip(items, item_specs)}

    def launch(items):
        if any(faults[item] == "launch" for item in items):
            raise error
        return launch_identity(items)

    for item in items:
        if faults[item] == "result":
            item.on_result = Mock(side_effect=error)
    make_executor(make_queue(items, launch=launch)).run_until_idle()
    for item in items:
        assert (item.results, item.errors) == (([], [error]) if faults[item] else ([item], []))


def test_exception_in_unbatch_fails_that_batch_and_is_logged(caplog):
    error, items = KeyError("bug"), [FakeItem(), FakeItem(), FakeItem()]
    launches = [
        InFlightBatch(AsyncOutput(None), Mock(side_effect=error)),
        launch_identity(items[2:]),
    ]
    make_executor(make_queue(items, capacity=2, launch=Mock(side_effect=launches))).run_until_idle()
    assert [item.errors for item in items] == [[error], [error], []]
    assert items[2].results == [items[2]]
    assert "KeyError: 'bug'" in caplog.text


def test_device_error_propagates_to_end_the_engine(monkeypatch):
    raise_device_error = Mock(side_effect=RuntimeError("CUDA error: illegal memory access"))
    item = FakeItem()
    executor = make_executor(make_queue([item], launch=raise_device_error))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="illegal"):
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "synchronize", raise_device_error)
        executor.step()
    assert item.errors == []


class DelayedOutput:
    """Ready after `poll_count` polls, or once the next output on its CUDA stream is ready."""

    def __init__(self, poll_count):
        self.poll_count, self.successor = poll_count, None

    def is_complete(self):
        return self.poll_count < 0 or bool(self.successor and self.successor.is_complete())

    def is_ready(self):
        self.poll_count -= 1
        return self.is_complete()

    def wait(self):
        assert self.is_complete()


@given(st.lists(st.integers(0, 5), max_size=8))
def test_steps_of_one_queue_finish_in_order_without_waiting_for_another_queue(poll_counts):
    launched, finished = [], []

    def launch(items):
        output = DelayedOutput(poll_counts[len(launched)])
        if launched:
            launched[-1].successor = output
        launched.append(output)
        return InFlightBatch(output, lambda _: finished.append(output) or items)

    never_ready = InFlightBatch(DelayedOutput(10**9), pytest.fail)
    executor = make_executor(
        make_queue([FakeItem()], launch=Mock(return_value=never_ready)),
        make_queue([FakeItem() for _ in poll_counts], capacity=1, launch=launch),
    )
    for _ in range(100):
        executor.step()
    assert finished == launched
    assert len(finished) == len(poll_counts)
