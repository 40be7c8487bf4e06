"""A cache of CUDA graphs that is bounded in bytes, and evicts idle graphs after a timeout."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from cuda_cache.device import Device, Graph, GraphCapturer, LaunchFunction
from cuda_cache.recovery import OutOfDeviceMemoryError, OutOfMemoryRetry
from cuda_cache.workspace_reserve import WorkspaceReserve

log = logging.getLogger(__name__)

MIN_IDLE_SECONDS = 2.0  # a group that was used more recently is not evicted for another
BACKOFF_SECONDS = 5.0  # how long a group runs eagerly after a failed capture


@dataclass(kw_only=True, eq=False)
class GraphGroup:
    """One stage's graphs, by bucket. They share a memory pool, so they are evicted together."""

    name: str
    capturer: GraphCapturer
    buckets: Sequence[int]
    make_launch: Callable[[int], LaunchFunction]  # for a batch of that many padding rows
    graphs: dict[int, Graph] = field(default_factory=dict)
    size_bytes: int = 0
    expected_bytes: int = 0
    last_used: float = 0.0
    eager_until: float = 0.0
    capture_count: int = 0
    replay_count: int = 0
    eager_count: int = 0
    eviction_count: int = 0


class GraphCache:
    """Captures and evicts the `GraphGroup`s of one device, within `budget_bytes`."""

    def __init__(self, device: Device, idle_timeout: float, clock: Callable[[], float]) -> None:
        self.groups: list[GraphGroup] = []
        self.budget_bytes = 0
        self.oom_retry = OutOfMemoryRetry(self.trim)
        self._device = device
        self._idle_timeout = idle_timeout
        self._clock = clock
        self._workspace = WorkspaceReserve(device)

    @property
    def size_bytes(self) -> int:
        return sum(group.size_bytes for group in self.groups)

    def get_graph(self, group: GraphGroup, bucket: int) -> Graph | None:
        """Return the graph of `bucket`, capturing it if necessary. None means: run eagerly."""
        now = group.last_used = self._clock()
        if graph := group.graphs.get(bucket):
            return graph
        if now >= group.eager_until and self._try_fit_budget(group):
            self._try_capture(group, bucket)
        if bucket not in group.graphs:
            self._workspace.release()
        return group.graphs.get(bucket)

    def sweep(self) -> None:
        """Evict the groups that have been unused for the idle timeout, and keep a workspace."""
        idle_groups = self._get_idle_groups(self._idle_timeout)
        evicted = self._get_evicted_groups()
        growth_bytes = self._get_workspace_bytes(
            [*evicted, *idle_groups]
        ) - self._get_workspace_bytes(evicted)
        if sum(group.size_bytes for group in idle_groups) > growth_bytes:
            self._evict(idle_groups)
        self._reserve_workspace()

    def trim(self) -> None:
        """Evict every group that is not in active use, and empty the allocator's cache."""
        self._workspace.release()
        self._evict(self._get_idle_groups(MIN_IDLE_SECONDS))
        self._device.trim()

    def clear(self) -> None:
        self._workspace.release()
        self._evict(self.groups)

    def remove_group(self, group: GraphGroup) -> None:
        self._evict([group])
        self.groups.remove(group)

    def _reserve_workspace(self) -> None:
        evicted = self._get_evicted_groups()
        # While a group runs eagerly, the allocator's cache holds the workspace.
        if all(group.last_used <= self._clock() - MIN_IDLE_SECONDS for group in evicted):
            self._workspace.resize(self._get_workspace_bytes(evicted))

    def _get_workspace_bytes(self, groups: Iterable[GraphGroup]) -> int:
        """Return the memory with which any one of `groups` can run eagerly."""
        library_bytes = self._device.library_workspace_bytes
        return max((group.expected_bytes + library_bytes for group in groups), default=0)

    def _get_evicted_groups(self) -> list[GraphGroup]:
        return [group for group in self.groups if not group.graphs]

    def _check_free_memory(self, group: GraphGroup) -> None:
        """Refuse a new pool for `group` that would take the workspace of other evicted groups."""
        others = [other for other in self._get_evicted_groups() if other is not group]
        missing_bytes = max(0, self._get_workspace_bytes(others) - self._workspace.size_bytes)
        if self._device.get_free_bytes() < group.expected_bytes + missing_bytes:
            raise OutOfDeviceMemoryError("the device has too little free memory")

    def _get_idle_groups(self, min_idle_seconds: float) -> list[GraphGroup]:
        """Return the idle groups that hold graphs, least recently used first."""
        cutoff = self._clock() - min_idle_seconds
        idle_groups = (group for group in self.groups if group.graphs and group.last_used <= cutoff)
        return sorted(idle_groups, key=lambda group: group.last_used)

    def _try_fit_budget(self, group: GraphGroup) -> bool:
        """Evict idle groups so that `group` fits the budget. If it cannot fit, evict none."""
        growth_bytes = max(0, group.expected_bytes - group.size_bytes)
        excess_bytes = self.size_bytes + growth_bytes - self.budget_bytes
        victims = []
        for victim in self._get_idle_groups(MIN_IDLE_SECONDS):
            if excess_bytes > 0:
                victims.append(victim)
                excess_bytes -= victim.size_bytes
        if excess_bytes > 0:
            return False
        self._evict(victims)
        return True

    def _try_capture(self, group: GraphGroup, bucket: int) -> None:
        try:
            if not group.graphs:
                self._check_free_memory(group)
            self.oom_retry.run(lambda: self._capture(group, bucket))
        except OutOfDeviceMemoryError as error:
            log.warning("%s runs without graphs for now: %s", group.name, error)
        else:
            group.expected_bytes = max(group.expected_bytes, group.size_bytes)
            if self._try_fit_budget(group):  # the capture may have been larger than expected
                return
        self._evict([group])
        group.eager_until = self._clock() + BACKOFF_SECONDS

    def _capture(self, group: GraphGroup, bucket: int) -> None:
        if not group.graphs:
            group.capturer.reset_pool()
            group.capturer.warm_up(group.make_launch(group.buckets[0]))
        # The largest bucket is captured first, so that smaller ones reuse its memory blocks.
        for row_count in (group.buckets[-1], bucket):
            if row_count in group.graphs:
                continue
            initial_bytes = self._device.get_reserved_bytes()
            try:
                group.graphs[row_count] = group.capturer.capture(group.make_launch(row_count))
            except Exception:
                self._evict([group])  # a failed capture can corrupt the shared memory pool
                raise
            group.size_bytes += max(0, self._device.get_reserved_bytes() - initial_bytes)
            group.capture_count += 1

    def _evict(self, victims: Sequence[GraphGroup]) -> None:
        # Deleting a graph frees the cuBLAS workspace of its stream. PyTorch has a fixed number of
        # streams, so groups can share one, and such groups must be evicted together.
        stream_ids = {group.capturer.stream_id for group in victims if group.graphs}
        if not stream_ids:
            return
        self._device.trim()  # waits for replays in flight
        for group in self.groups:
            if group.graphs and group.capturer.stream_id in stream_ids:
                group.graphs.clear()
                group.size_bytes = 0
                group.eviction_count += 1
        self._device.trim()
