import weakref

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from cuda_cache.arena import ROWS, CapacityRequest, TensorSpec
from cuda_cache.device import Device
from cuda_cache.lease import Lease
from cuda_cache.memory import MemoryManager

CAPACITY, SCRATCH_ROWS = 12, 2


def create_pool(memory):
    specs = {"x": TensorSpec((ROWS, 100), torch.uint8)}
    scope = memory.create_scope("test")
    pool = scope.create_pool("pool", specs, CapacityRequest(CAPACITY), SCRATCH_ROWS)
    pool.resize(CAPACITY)
    return pool


class PoolStateMachine(RuleBasedStateMachine):
    """Allocates, releases, launches steps and finishes them, in any order."""

    def __init__(self):
        super().__init__()
        memory = MemoryManager(Device())
        self.pool, self.in_flight = create_pool(memory), memory.in_flight
        self.leases, self.rows_by_lease, self.rows_by_step = [], {}, {}

    @rule(row_count=st.integers(1, CAPACITY))
    def allocate(self, row_count):
        lease = Lease()
        first_row = self.pool.allocate_rows(lease, row_count)
        if first_row is None:
            assert self.rows_by_lease or self.rows_by_step
            return
        rows = set(range(first_row, first_row + row_count))
        assert rows <= set(range(SCRATCH_ROWS, SCRATCH_ROWS + CAPACITY))
        assert rows.isdisjoint(set().union(*self.rows_by_lease.values()))
        assert rows.isdisjoint(set().union(*self.rows_by_step.values()))
        self.leases.append(lease)
        self.rows_by_lease[lease] = rows

    @precondition(lambda self: self.leases)
    @rule(choice=st.integers(0, 50))
    def release(self, choice):
        lease = self.leases[choice % len(self.leases)]  # which may already be released
        self.rows_by_lease.pop(lease, None)
        lease.release()

    @rule()
    def launch_step(self):
        step = object()
        self.rows_by_step[step] = set().union(*self.rows_by_lease.values())
        self.in_flight.add(step)

    @precondition(lambda self: self.rows_by_step)
    @rule(choice=st.integers(0, 50))
    def finish_step(self, choice=0):
        step = self.in_flight.steps[choice % len(self.rows_by_step)]
        del self.rows_by_step[step]
        self.in_flight.remove(step)

    @invariant()
    def rows_in_use_match_leases_when_idle(self):
        if not self.rows_by_step:
            assert self.pool.rows_in_use == sum(map(len, self.rows_by_lease.values()))

    def teardown(self):
        for choice in range(len(self.leases)):
            self.release(choice)
        while self.rows_by_step:
            self.finish_step()
        assert self.pool.allocate_rows(Lease(), CAPACITY) == SCRATCH_ROWS


TestPool = PoolStateMachine.TestCase


def test_lease_runs_each_cleanup_once_in_lifo_order_and_late_ones_immediately():
    lease, calls = Lease(), []
    lease.add_cleanup(lambda: calls.append("first"))
    lease.add_cleanup(lambda: calls.append("second"))
    lease.release()
    lease.release()
    lease.add_cleanup(lambda: calls.append("late"))
    assert calls == ["second", "first", "late"]


def test_resize_frees_old_tensors_before_allocating_and_failure_leaves_none():
    memory = MemoryManager(Device())
    pool, was_alive_at_trim = create_pool(memory), []
    old_tensor = weakref.ref(pool["x"])
    memory.device.trim = lambda: was_alive_at_trim.append(old_tensor() is not None)
    with pytest.raises(RuntimeError):
        pool.resize(1 << 50)
    assert was_alive_at_trim == [False]
    assert pool.capacity == 0
    with pytest.raises(KeyError):
        pool["x"]
