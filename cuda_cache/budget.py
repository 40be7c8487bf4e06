"""Divides one memory budget among weights, pools, CUDA graphs and workspace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cuda_cache.arena import Pool

GRAPH_OVERHEAD_FACTOR = 1.25  # a graph pool that buckets share fragments more than one eager run
PLAN_SEARCH_STEPS = 1000


class MemoryBudgetError(Exception):
    """The models do not fit in the memory budget."""


def format_bytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if abs(size) >= 2**30 else f"{size / 2**20:.0f} MiB"


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """Bytes by use, and the capacity of each pool."""

    budget: int
    weights: int
    workspace: int  # library workspaces, stage inputs and the largest eager step
    headroom: int
    graphs: int = 0
    state: int = 0  # the pools
    pool_capacities: tuple[int, ...] = ()

    @property
    def total(self) -> int:
        return self.weights + self.state + self.graphs + self.workspace + self.headroom

    def __str__(self) -> str:
        uses = ("weights", "state", "graphs", "workspace", "headroom")
        parts = ", ".join(f"{use} {format_bytes(getattr(self, use))}" for use in uses)
        return f"{format_bytes(self.total)} of a {format_bytes(self.budget)} budget ({parts})"


def complete_plan(fixed: MemoryPlan, graph_bytes: int, pools: Sequence[Pool]) -> MemoryPlan:
    """Add graphs and pools to `fixed`, a plan that has neither.

    The budget goes first to each pool's minimum, then to the graphs, and then to an equal fraction
    of each pool's request. Raises `MemoryBudgetError` if the minimums do not fit.
    """
    minimum = _size_pools(fixed, pools, fraction=0.0)
    if minimum.total > fixed.budget:
        raise MemoryBudgetError(f"this needs at least {minimum}")
    graphs = min(int(graph_bytes * GRAPH_OVERHEAD_FACTOR), fixed.budget - minimum.total)
    candidates = (
        _size_pools(replace(fixed, graphs=graphs), pools, step / PLAN_SEARCH_STEPS)
        for step in range(PLAN_SEARCH_STEPS, -1, -1)
    )
    return next(plan for plan in candidates if plan.total <= plan.budget)


def _size_pools(plan: MemoryPlan, pools: Sequence[Pool], fraction: float) -> MemoryPlan:
    capacities = tuple(pool.request.get_scaled_rows(fraction) for pool in pools)
    state = sum(pool.get_bytes(capacity) for pool, capacity in zip(pools, capacities))
    return replace(plan, state=state, pool_capacities=capacities)
