"""One device's memory budget, and the share of it that each model owns."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from cuda_cache.arena import CapacityRequest, Pool, TensorSpec
from cuda_cache.budget import MemoryBudgetError, MemoryPlan, complete_plan, format_bytes
from cuda_cache.device import Device
from cuda_cache.graphs import GraphCache
from cuda_cache.in_flight import InFlightSteps
from cuda_cache.recovery import is_out_of_memory
from cuda_cache.stage import Stage

DEFAULT_BUDGET_FRACTION = 0.9  # of the memory that is free at start


def compute_budget(device: Device, limit_bytes: int | None) -> int:
    free_bytes = device.get_free_bytes()
    if limit_bytes:
        return min(limit_bytes, free_bytes)
    return int(free_bytes * DEFAULT_BUDGET_FRACTION)


class MemoryManager:
    """Plans the memory of every model on a device.

    Each model declares its weights, pools and stages in a scope from `create_scope`. Then
    `plan_and_allocate` sizes all the pools together and captures the graphs.
    """

    def __init__(
        self,
        device: Device,
        limit_bytes: int | None = None,
        graph_idle_timeout: float = 120.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.device = device
        self.budget_bytes = compute_budget(device, limit_bytes)
        self.graphs = GraphCache(device, graph_idle_timeout, clock)
        self.in_flight: InFlightSteps = InFlightSteps()
        self.scopes: list[MemoryScope] = []
        self._driver_bytes = 0

    @property
    def weight_bytes(self) -> int:
        return sum(scope.weight_bytes for scope in self.scopes)

    @property
    def pools(self) -> list[Pool]:
        return [pool for scope in self.scopes for pool in scope.pools]

    @property
    def stages(self) -> list[Stage]:
        return [stage for scope in self.scopes for stage in scope.stages]

    def create_scope(self, name: str) -> "MemoryScope":
        self.scopes.append(MemoryScope(name, self))
        return self.scopes[-1]

    @contextmanager
    def translate_load_errors(self) -> Iterator[None]:
        """Raise `MemoryBudgetError` for an allocation failure while models load."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise MemoryBudgetError(
                f"the device ran out with {format_bytes(self.weight_bytes)} of weights loaded, "
                f"in a {format_bytes(self.budget_bytes)} budget"
            ) from error

    def plan_and_allocate(self) -> MemoryPlan:
        """Measure the stages' peak memory, size the pools to the budget, and capture graphs."""
        self.graphs.clear()  # they hold the addresses of the pool tensors that are replaced below
        plan = self._make_plan()
        for pool, capacity in zip(self.pools, plan.pool_capacities):
            pool.resize(capacity)
        self.graphs.budget_bytes = plan.graphs
        for group in self.graphs.groups:
            for bucket in reversed(group.buckets):
                self.graphs.get_graph(group, bucket)
        self.device.trim()
        self._driver_bytes = self.device.get_driver_bytes()
        self.device.set_memory_limit(self.budget_bytes - self.device.headroom_bytes)
        return plan

    def get_usage(self) -> dict[str, int]:
        """Return the bytes that are held now, by use."""
        tracked = {
            "weights": self.weight_bytes,
            "state": sum(scope.pool_bytes for scope in self.scopes),
            "graphs": self.graphs.size_bytes,
        }
        workspace_bytes = max(0, self.device.get_reserved_bytes() - sum(tracked.values()))
        return tracked | {"workspace": workspace_bytes, "driver": self._driver_bytes}

    def _make_plan(self) -> MemoryPlan:
        peak_bytes = max((stage.warm_up() for stage in self.stages), default=0)
        fixed = MemoryPlan(
            budget=self.budget_bytes,
            weights=self.weight_bytes,
            workspace=self.get_usage()["workspace"] + peak_bytes,
            headroom=self.device.headroom_bytes,
        )
        graph_bytes = sum(group.expected_bytes for group in self.graphs.groups)
        return complete_plan(fixed, graph_bytes, self.pools)


class MemoryScope:
    """One model's weights, pools and stages. Pools and stages are named `SCOPE/NAME` in metrics."""

    def __init__(self, name: str, manager: MemoryManager) -> None:
        self.name = name
        self.device = manager.device
        self.weight_bytes = 0
        self.weight_dtypes: set[torch.dtype] = set()
        self.pools: list[Pool] = []
        self.stages: list[Stage] = []
        self._manager = manager

    @property
    def pool_bytes(self) -> int:
        return sum(pool.get_bytes(pool.capacity) for pool in self.pools)

    def load_weight(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copy a constant to the device as `dtype`, which defaults to the device's precision."""
        dtype = dtype or self.device.dtype
        self.charge_weight(tensor.numel(), dtype)
        # A view of a memory-mapped checkpoint would keep all of the file's pages resident.
        return tensor.detach().to(self.device.torch_device, dtype, copy=tensor.is_cpu).contiguous()

    def charge_weight(self, element_count: int, dtype: torch.dtype) -> None:
        """Count a constant against the budget, before the caller allocates it."""
        self.weight_bytes += element_count * dtype.itemsize
        self.weight_dtypes.add(dtype)
        budget_bytes, headroom_bytes = self._manager.budget_bytes, self.device.headroom_bytes
        if self._manager.weight_bytes + headroom_bytes > budget_bytes:
            raise MemoryBudgetError(
                f"the weights alone exceed the {format_bytes(budget_bytes)} budget, "
                f"of which {format_bytes(headroom_bytes)} is headroom"
            )

    def create_pool(
        self,
        name: str,
        specs: dict[str, TensorSpec],
        request: CapacityRequest,
        scratch_rows: int = 1,
    ) -> Pool:
        """Declare a pool. It has only its `scratch_rows` until the memory plan sizes it."""
        pool = Pool(
            name=f"{self.name}/{name}",
            specs=specs,
            request=request,
            scratch_rows=scratch_rows,
            device=self.device,
            in_flight=self._manager.in_flight,
        )
        self.pools.append(pool)
        return pool

    def add_stage(
        self,
        name: str,
        function: Callable[..., Tensor | None],
        input_specs: Sequence[TensorSpec],
        buckets: Sequence[int],
        use_side_stream: bool = False,
    ) -> Stage:
        """Declare a stage that calls `function` with one tensor for each of `input_specs`."""
        stage = Stage(
            name=f"{self.name}/{name}",
            function=function,
            input_specs=input_specs,
            buckets=buckets,
            use_side_stream=use_side_stream,
            device=self.device,
            cache=self._manager.graphs,
        )
        self.stages.append(stage)
        return stage

    def close(self) -> None:
        """Free the graphs and pools, and return the scope's share of the budget.

        The caller must first drop its references to the weights. A second call does nothing.
        """
        if self not in self._manager.scopes:
            return
        self._manager.scopes.remove(self)
        self.device.trim()  # waits for steps in flight
        while self.stages:
            self.stages.pop().close()
        while self.pools:
            self.pools.pop().close()
        self.weight_bytes = 0
        self.device.trim()
