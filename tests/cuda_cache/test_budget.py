import pytest
import torch

from cuda_cache.arena import ROWS, CapacityRequest, TensorSpec
from cuda_cache.budget import MemoryBudgetError, MemoryPlan, complete_plan
from cuda_cache.device import Device
from cuda_cache.memory import MemoryManager


def make_plan(budget, *requests):
    """Plan pools of 100 bytes per row, with 2,000 fixed bytes and 1,000 for graphs."""
    scope, specs = (
        MemoryManager(Device()).create_scope("test"),
        {"x": TensorSpec((ROWS, 100), torch.uint8)},
    )
    pools = [scope.create_pool("pool", specs, request, scratch_rows=0) for request in requests]
    fixed = MemoryPlan(budget=budget, weights=1000, workspace=500, headroom=500)
    return complete_plan(fixed, graph_bytes=800, pools=pools)


def test_plan_with_large_budget_allocates_only_requested_rows():
    plan = make_plan(10**9, CapacityRequest(10), CapacityRequest(20))
    assert plan.pool_capacities == (10, 20)


def test_plan_with_small_budget_scales_pools_equally_down_to_their_minimums():
    requests = CapacityRequest(100), CapacityRequest(20), CapacityRequest(20, minimum=20)
    plan = make_plan(3000 + 8000, *requests)
    assert plan.pool_capacities == (50, 10, 20)
    assert plan.total <= plan.budget


def test_plan_reduces_graphs_before_a_pool_minimum():
    assert make_plan(2000 + 1000 + 300, CapacityRequest(10, minimum=10)).graphs == 300


def test_plan_that_cannot_fit_raises_with_the_sizes():
    with pytest.raises(
        MemoryBudgetError, match=r"at least 95 MiB of a 10 MiB budget .*state 95 MiB"
    ):
        make_plan(10 << 20, CapacityRequest(10**6, minimum=10**6))
