"""The memory layer on a real GPU, measured by the driver."""

import gc
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from cuda_cache.arena import ROWS, CapacityRequest, TensorSpec
from cuda_cache.budget import MemoryBudgetError
from cuda_cache.cuda import CudaDevice
from cuda_cache.graphs import BACKOFF_SECONDS
from cuda_cache.memory import MemoryManager
from cuda_cache.recovery import OutOfDeviceMemoryError
from tests.support.devices import FakeClock, occupy_gpu_memory

pytestmark = pytest.mark.gpu

MIB = 1 << 20
INPUT_SPECS = [TensorSpec((ROWS,), torch.float32)]


class StageHarness:
    """Two stages that each need 16 MiB per row, and call cuBLAS."""

    def __init__(self, limit_bytes=None):
        gc.collect()
        self.clock, self.device = FakeClock(), CudaDevice(dtype=torch.float32)
        self.extra_bytes = 0
        self.memory = MemoryManager(self.device, limit_bytes, clock=self.clock)
        self.scope = self.memory.create_scope("test")
        self.identity = self.scope.load_weight(torch.eye(1024))
        self.first, self.second = (
            self.scope.add_stage(name, self.add_one, INPUT_SPECS, [1, 4, 16, 32])
            for name in ("first", "second")
        )

    def add_one(self, x):
        torch.empty(self.extra_bytes, dtype=torch.uint8, device="cuda")
        expanded = x[:, None, None].expand(-1, 2048, 1024).contiguous()
        return (expanded @ self.identity).amax((1, 2)) + 1

    def run_stage(self, stage, row_count):
        x = np.arange(row_count, dtype=np.float32)
        assert stage(x).wait().tolist() == (x + 1).tolist()

    def get_free_bytes(self):
        torch.cuda.synchronize()
        return self.device.get_free_bytes()


@pytest.fixture
def harness():
    harness = StageHarness()
    harness.plan = harness.memory.plan_and_allocate()
    return harness


def test_plan_covers_reserved_memory_and_load_allocates_no_more(harness):
    free_bytes, capture_count = harness.get_free_bytes(), harness.first.group.capture_count
    for row_count in range(1, 33):
        harness.run_stage(harness.first, row_count)
        harness.run_stage(harness.second, row_count)
    group = harness.first.group
    assert harness.get_free_bytes() == free_bytes
    assert (group.capture_count, group.eager_count) == (capture_count, 0)
    assert 512 * MIB <= group.size_bytes <= 600 * MIB  # the largest bucket's needs, not the sum
    assert harness.memory.graphs.size_bytes <= harness.plan.graphs


def test_idle_group_frees_its_memory_and_other_group_still_replays(harness):
    free_bytes, size = harness.get_free_bytes(), harness.first.group.size_bytes
    harness.clock.now += 121
    harness.run_stage(harness.second, 3)
    harness.memory.graphs.trim()
    assert harness.get_free_bytes() - free_bytes >= size
    canary = torch.full((600 * MIB,), 7, dtype=torch.uint8, device="cuda")
    harness.run_stage(harness.second, 32)
    assert (canary == 7).all()
    assert harness.second.group.eviction_count == 0


def test_repeated_recapture_neither_leaks_nor_holds_two_pools(harness):
    free_byte_counts = []
    torch.cuda.reset_peak_memory_stats()
    reserved = torch.cuda.memory_reserved()
    for cycle in range(1000):
        harness.clock.now += 121
        harness.run_stage(harness.second, 5)
        harness.memory.graphs.trim()
        harness.run_stage(harness.first, 1 + cycle % 4)
        free_byte_counts.append(harness.get_free_bytes())
    assert harness.first.group.eviction_count == 1000
    assert abs(free_byte_counts[-1] - free_byte_counts[3]) <= 16 * MIB
    assert torch.cuda.max_memory_reserved() < reserved + 128 * MIB


def test_failed_captures_leak_nothing_and_replay_resumes(harness):
    harness.memory.graphs.clear()
    harness.extra_bytes, free_byte_counts = 1 << 40, []
    for _ in range(100):
        harness.clock.now += BACKOFF_SECONDS
        with pytest.raises(OutOfDeviceMemoryError):
            harness.run_stage(harness.first, 2)
        free_byte_counts.append(harness.get_free_bytes())
    harness.extra_bytes = 0
    harness.clock.now += BACKOFF_SECONDS
    replay_count = harness.first.group.replay_count
    harness.run_stage(harness.first, 2)
    assert free_byte_counts[-1] >= free_byte_counts[1] - 2 * MIB
    assert harness.first.group.replay_count == replay_count + 1


def test_capture_out_of_memory_falls_back_to_small_eager_step(harness):
    harness.memory.graphs.clear()
    reserved_bytes = harness.device.get_reserved_bytes()
    harness.device.set_memory_limit(
        reserved_bytes + 400 * MIB
    )  # less than the largest bucket needs
    harness.run_stage(harness.first, 2)
    harness.device.trim()
    assert (harness.first.group.graphs, harness.first.group.eager_count) == ({}, 1)
    assert (
        harness.device.get_reserved_bytes() <= reserved_bytes + 100 * MIB
    )  # at most cuBLAS workspaces


def test_failed_allocation_evicts_idle_group(harness):
    harness.clock.now += 121
    harness.run_stage(harness.second, 1)
    harness.memory.graphs.trim()
    harness.clock.now += 10
    harness.device.set_memory_limit(harness.device.get_reserved_bytes() + 400 * MIB)
    harness.run_stage(harness.first, 32)
    assert (harness.second.group.eviction_count, harness.memory.graphs.oom_retry.retry_count) == (
        1,
        1,
    )
    assert harness.first.group.graphs


def test_pools_shrink_to_budget_or_raise_below_minimum():
    specs = {"x": TensorSpec((ROWS, MIB), torch.uint8)}
    harness = StageHarness(limit_bytes=4 << 30)
    free_bytes, pool = (
        harness.get_free_bytes(),
        harness.scope.create_pool("big", specs, CapacityRequest(10_000)),
    )
    harness.memory.plan_and_allocate()
    assert 500 < pool.capacity < 2000
    assert free_bytes - harness.get_free_bytes() < 4 << 30

    harness = StageHarness(limit_bytes=4 << 30)
    harness.scope.create_pool("big", specs, CapacityRequest(10_000, minimum=10_000))
    with pytest.raises(MemoryBudgetError, match=r"state 9\.77 GiB"):
        harness.memory.plan_and_allocate()


def test_800_small_graphs_in_steady_use_are_never_recaptured():
    clock = FakeClock()
    memory = MemoryManager(CudaDevice(), 4 << 30, clock=clock)
    scope = memory.create_scope("test")
    stages = [
        scope.add_stage(str(n), lambda x: x + 1, INPUT_SPECS, range(1, 41)) for n in range(20)
    ]
    memory.plan_and_allocate()
    for _, stage, size in itertools.product(range(3), stages, range(1, 41)):
        clock.now += 0.1
        assert stage(np.ones(size, np.float32)).wait().tolist() == [2] * size
        memory.graphs.sweep()
    assert sum(stage.group.capture_count for stage in stages) == 800


def test_side_stream_stage_overtakes_default_stream_with_and_without_graphs():
    memory, x = MemoryManager(CudaDevice(), 4 << 30), np.ones(3, np.float32)
    scope = memory.create_scope("test")
    stage = scope.add_stage("side", lambda x: x + 1, INPUT_SPECS, [4], use_side_stream=True)
    memory.plan_and_allocate()
    for is_eager in (False, True):
        stage(x).wait()  # a first allocation may wait for the whole device
        torch.cuda._sleep(1 << 31)
        assert stage(2 * x).wait().tolist() == [3, 3, 3]
        assert not torch.cuda.default_stream().query()
        assert (stage.group.eager_count > 0) == is_eager
        memory.graphs.clear()
        stage.group.eager_until = float("inf")


def test_stage_recovers_after_another_process_fills_the_device(harness):
    harness.memory.graphs.clear()
    with occupy_gpu_memory(free_bytes=0):
        for _ in range(3):
            harness.clock.now += BACKOFF_SECONDS
            with pytest.raises(OutOfDeviceMemoryError):
                harness.run_stage(harness.first, 32)
    harness.clock.now += BACKOFF_SECONDS
    harness.run_stage(harness.first, 32)
    assert harness.first.group.graphs


def test_swept_stages_run_although_another_process_fills_the_device(harness):
    free_bytes = harness.get_free_bytes()
    harness.clock.now += 121
    harness.memory.graphs.sweep()
    assert harness.get_free_bytes() - free_bytes > 300 * MIB
    with occupy_gpu_memory(free_bytes=0):
        for stage, row_count in itertools.product((harness.first, harness.second), (1, 32, 5)):
            harness.run_stage(stage, row_count)
    assert (harness.first.group.eager_count, harness.second.group.eager_count) == (3, 3)


def test_timer_measures_device_work_between_start_and_stop_only():
    timer = CudaDevice().create_timer()

    def measure_seconds(cycles_before, cycles_inside):
        torch.cuda._sleep(cycles_before)
        timer.start()
        torch.cuda._sleep(cycles_inside)
        timer.stop()
        return timer.get_seconds()

    assert measure_seconds(1, 1 << 29) > 10 * measure_seconds(1 << 29, 1 << 20) > 0


@pytest.mark.skipif("PYTORCH_CUDA_ALLOC_CONF" in os.environ, reason="already in that subprocess")
def test_this_module_passes_with_expandable_segments():
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", __file__]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
