"""The graph cache's policy, on a fake device. Each stage needs 10 bytes per row."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cuda_cache.arena import ROWS, CapacityRequest, TensorSpec
from cuda_cache.graphs import BACKOFF_SECONDS, MIN_IDLE_SECONDS
from cuda_cache.memory import MemoryManager
from cuda_cache.recovery import OutOfDeviceMemoryError, OutOfMemoryRetry, is_out_of_memory
from cuda_cache.stage import make_buckets
from tests.support.devices import FakeClock, FakeDevice


class GraphCacheHarness:
    def __init__(self, stage_count=3, budget=None):
        self.clock, self.device, self.last_input = FakeClock(), FakeDevice(100_000), None
        self.memory = MemoryManager(self.device, clock=self.clock)
        self.cache, self.scope = self.memory.graphs, self.memory.create_scope("test")
        specs = [TensorSpec((ROWS,), torch.int64)]
        self.stages = [
            self.scope.add_stage(str(index), self.double_input, specs, [1, 4, 10])
            for index in range(stage_count)
        ]
        self.memory.plan_and_allocate()
        if budget is not None:
            self.cache.clear()
            self.cache.budget_bytes, self.device.peak_bytes = budget, 0

    def double_input(self, x):
        self.device.allocate(10 * len(x))
        self.last_input = x.tolist()
        return x * 2

    def run_stage(self, index, row_count=3, delay=0.0):
        self.clock.now += delay
        x = np.arange(1, row_count + 1)
        assert self.stages[index](x).wait().tolist() == (2 * x).tolist()

    def get_group_values(self, attribute):
        return [getattr(stage.group, attribute) for stage in self.stages]


def test_every_row_count_replays_a_bucket_captured_at_startup():
    harness = GraphCacheHarness()
    for row_count in [*range(1, 11), 2]:
        harness.run_stage(0, row_count)
    assert harness.last_input == [1, 2, 0, 0]  # padding is zeros, not the previous batch
    assert harness.get_group_values("capture_count") == [3, 3, 3]
    assert (
        harness.get_group_values("replay_count")[0],
        harness.get_group_values("eager_count")[0],
    ) == (11, 0)


def test_recapture_starts_with_largest_bucket_so_pool_does_not_grow():
    harness = GraphCacheHarness(budget=1000)
    for row_count in (1, 4, 10):
        harness.run_stage(0, row_count)
    assert harness.get_group_values("size_bytes")[0] == harness.device.get_reserved_bytes() == 100


def test_sweep_evicts_idle_groups_and_keeps_the_workspace_of_one():
    harness = GraphCacheHarness()
    harness.run_stage(1, delay=119)
    harness.cache.sweep()
    assert harness.device.get_reserved_bytes() == 300
    harness.clock.now += 2
    harness.cache.sweep()
    assert harness.get_group_values("size_bytes") == [0, 100, 0]
    assert harness.device.get_reserved_bytes() == 200


def test_sweep_keeps_graphs_whose_workspace_would_take_as_much_memory():
    harness = GraphCacheHarness(stage_count=1)
    harness.clock.now += 121
    harness.cache.sweep()
    assert harness.get_group_values("eviction_count") == [0]


def test_every_stage_runs_after_a_sweep_although_the_device_has_been_filled():
    harness = GraphCacheHarness()
    for _ in range(2):
        harness.clock.now += 121
        harness.cache.sweep()
        harness.device.total_bytes = harness.device.get_reserved_bytes()
        for index in range(3):
            harness.run_stage(index, row_count=10)
            harness.cache.sweep()
    assert harness.get_group_values("eager_count") == [2, 2, 2]
    assert harness.cache.oom_retry.retry_count == 0


def test_workspace_is_returned_once_every_group_has_graphs_again():
    harness = GraphCacheHarness()
    harness.clock.now += 121
    for index, expected_bytes in enumerate([100, 100, 0]):
        harness.run_stage(index)
        harness.cache.sweep()
        assert harness.device.get_block_bytes() == expected_bytes


def test_workspace_that_does_not_fit_is_reserved_in_part():
    harness = GraphCacheHarness(budget=1000)
    harness.device.total_bytes = 80
    harness.clock.now += MIN_IDLE_SECONDS
    harness.cache.sweep()
    assert harness.device.get_block_bytes() == 75


def test_least_recently_used_group_is_evicted_before_another_is_captured():
    harness = GraphCacheHarness(budget=200)
    for index in (0, 1, 0, 2):
        harness.run_stage(index, delay=MIN_IDLE_SECONDS + 1)
    assert harness.get_group_values("size_bytes") == [100, 0, 100]
    assert harness.device.peak_bytes == 200


def test_working_set_over_budget_runs_eagerly_without_thrashing():
    harness = GraphCacheHarness(budget=200)
    initial_counts = harness.get_group_values("capture_count")
    for step in range(300):
        harness.run_stage(step % 3, delay=0.1)
    assert [
        count - initial
        for count, initial in zip(harness.get_group_values("capture_count"), initial_counts)
    ] == [2, 2, 0]
    assert harness.get_group_values("eager_count") == [0, 0, 100]


def test_many_small_graphs_in_steady_use_are_never_recaptured():
    harness = GraphCacheHarness(stage_count=270)
    for _ in range(3):
        for index in range(270):
            for row_count in (1, 4, 10):
                harness.run_stage(index, row_count, delay=0.05)
            harness.cache.sweep()
    assert sum(harness.get_group_values("capture_count")) == 810


def test_failed_allocation_evicts_idle_graphs_and_is_retried_once():
    harness = GraphCacheHarness(budget=1000)
    harness.run_stage(0)
    harness.device.total_bytes = 150
    harness.run_stage(1, row_count=10, delay=MIN_IDLE_SECONDS + 1)
    assert harness.get_group_values("size_bytes") == [0, 0, 0]
    assert (harness.cache.oom_retry.trim_count, harness.cache.oom_retry.retry_count) == (1, 1)


@pytest.mark.parametrize("expected_bytes", [100, 10], ids=["skipped", "attempted"])
def test_failed_capture_leaks_nothing_runs_eagerly_and_is_retried_after_backoff(expected_bytes):
    harness = GraphCacheHarness(budget=1000)
    harness.stages[0].group.expected_bytes = expected_bytes
    harness.device.total_bytes = 50
    harness.run_stage(0)
    harness.device.total_bytes = 1000
    harness.run_stage(0, delay=BACKOFF_SECONDS / 2)
    assert (harness.get_group_values("eager_count")[0], harness.device.get_reserved_bytes()) == (
        2,
        0,
    )
    harness.run_stage(0, delay=BACKOFF_SECONDS)
    assert (harness.get_group_values("eager_count")[0], harness.device.get_reserved_bytes()) == (
        2,
        100,
    )


def test_step_that_cannot_allocate_raises_out_of_device_memory():
    harness = GraphCacheHarness(budget=1000)
    harness.device.total_bytes = 5
    with pytest.raises(OutOfDeviceMemoryError):
        harness.run_stage(0)


def test_groups_that_share_a_capture_stream_are_evicted_together():
    harness = GraphCacheHarness()
    harness.stages[2].group.capturer.stream_id = harness.stages[0].group.capturer.stream_id
    harness.run_stage(1, delay=100)
    harness.run_stage(2)
    harness.cache.trim()
    assert harness.get_group_values("size_bytes") == [0, 100, 0]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 10), st.sampled_from([0, 1, 3, 130]))))
def test_graph_bytes_stay_within_budget_and_match_the_device(steps):
    harness = GraphCacheHarness(budget=250)
    for step in steps:
        harness.run_stage(*step)
        harness.cache.sweep()
        assert harness.cache.size_bytes == sum(harness.device.pool_bytes.values()) <= 250


def test_retry_trims_after_traceback_has_released_tensors():
    tensor_refs, was_alive_at_trim = [], []

    def function():
        tensor = torch.ones(1)
        tensor_refs.append(weakref.ref(tensor))
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")

    with pytest.raises(OutOfDeviceMemoryError):
        OutOfMemoryRetry(lambda: was_alive_at_trim.append(tensor_refs[-1]() is not None)).run(
            function
        )
    assert was_alive_at_trim == [False, False]


def test_retry_propagates_errors_other_than_out_of_memory():
    def function():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match="illegal"):
        OutOfMemoryRetry(lambda: pytest.fail("trimmed")).run(function)


@pytest.mark.parametrize(("free_bytes", "expected"), [(1 << 20, True), (1 << 32, False)])
def test_internal_error_is_out_of_memory_only_on_a_full_device(monkeypatch, free_bytes, expected):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_bytes, 1 << 33))
    assert is_out_of_memory(RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")) == expected


def test_make_buckets_spaces_sizes_between_powers_of_two():
    assert make_buckets(100, min_size=8) == [8, 16, 32, 64, 100]
    assert make_buckets(16, steps_per_doubling=2) == [1, 2, 3, 4, 6, 8, 12, 16]
    assert make_buckets(3, min_size=8) == [3]


def test_closing_a_scope_frees_its_graphs_and_budget_and_no_other():
    harness = GraphCacheHarness()
    other = harness.memory.create_scope("other")
    other.load_weight(torch.ones(50))
    other.create_pool("pool", {"x": TensorSpec((ROWS,), torch.uint8)}, CapacityRequest(9))
    other.add_stage("stage", harness.double_input, [TensorSpec((ROWS,), torch.int64)], [20])
    harness.memory.plan_and_allocate()
    usage = harness.memory.get_usage()
    assert (usage["weights"], usage["state"], usage["graphs"]) == (200, 10, 500)

    other.close()
    other.close()
    usage = harness.memory.get_usage()
    assert (usage["weights"], usage["state"], usage["graphs"]) == (0, 0, 300)
    assert harness.device.get_reserved_bytes() == 300
    harness.run_stage(0)
    assert harness.get_group_values("replay_count") == [1, 0, 0]
