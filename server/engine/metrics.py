"""The engine's part of `/metrics`, which is computed only when it is scraped."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric

from cuda_cache.memory import MemoryManager
from models.types import SAMPLE_RATE

LATENCY_BUCKETS_SECONDS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2, 5, 10)
# The attribute of `GraphGroup`, and the type, name and help text of its metric.
GRAPH_METRICS: dict[str, tuple[type[Counter | Gauge], str, str]] = {
    "capture_count": (Counter, "keel_graph_captures", "CUDA graphs captured"),
    "replay_count": (Counter, "keel_graph_replays", "Steps that replayed a CUDA graph"),
    "eager_count": (Counter, "keel_graph_misses", "Steps that ran eagerly, without a CUDA graph"),
    "eviction_count": (Counter, "keel_graph_evictions", "Evictions of a stage's CUDA graphs"),
    "size_bytes": (Gauge, "keel_graph_pool_bytes", "Device memory held by CUDA graphs"),
}


@dataclass
class SessionCount:
    limit: int
    active: int = 0


@dataclass(kw_only=True)
class TrafficStats:
    streams: SessionCount
    files: SessionCount
    sample_count: int = 0
    rejection_count: int = 0
    latency_sum_seconds: float = 0.0
    latency_bucket_counts: list[int] = field(
        default_factory=lambda: [0] * (len(LATENCY_BUCKETS_SECONDS) + 1)
    )

    def record_latencies(self, latencies: list[float]) -> None:
        """Add latencies in seconds. `Histogram.observe` would take a lock for each one."""
        for seconds in latencies:
            self.latency_bucket_counts[bisect_left(LATENCY_BUCKETS_SECONDS, seconds)] += 1
        self.latency_sum_seconds += sum(latencies)


class EngineMetrics:
    """A Prometheus collector."""

    def __init__(self, memory: MemoryManager, traffic: TrafficStats) -> None:
        self._memory = memory
        self._traffic = traffic
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def render(self) -> bytes:
        """Return the metrics in Prometheus' text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_traffic()
        yield from self._collect_pools()
        yield from self._collect_graphs()
        yield from self._collect_memory()

    def _collect_traffic(self) -> Iterator[Metric]:
        traffic = self._traffic
        yield Gauge("keel_streams_active", "Open realtime sessions", traffic.streams.active)
        yield Gauge("keel_streams_limit", "Maximum realtime sessions", traffic.streams.limit)
        yield Gauge("keel_files_active", "File requests in progress", traffic.files.active)
        yield Counter("keel_refusals", "Requests rejected with 429", traffic.rejection_count)
        yield Counter("keel_audio_seconds", "Audio received", traffic.sample_count / SAMPLE_RATE)
        upper_bounds = [*map(str, LATENCY_BUCKETS_SECONDS), "+Inf"]
        yield HistogramMetricFamily(
            "keel_stream_lag_seconds",
            "Latency from the arrival of audio until its delta is ready to send",
            list(zip(upper_bounds, accumulate(traffic.latency_bucket_counts))),
            traffic.latency_sum_seconds,
        )

    def _collect_pools(self) -> Iterator[Metric]:
        in_use = Gauge("keel_slots_in_use", "Allocated slots", labels=["pool"])
        capacity = Gauge("keel_slots_total", "Slot capacity", labels=["pool"])
        for pool in self._memory.pools:
            in_use.add_metric([pool.name], pool.rows_in_use)
            capacity.add_metric([pool.name], pool.capacity)
        yield from (in_use, capacity)

    def _collect_graphs(self) -> Iterator[Metric]:
        for attribute, (metric_type, name, help_text) in GRAPH_METRICS.items():
            metric = metric_type(name, help_text, labels=["stage"])
            for stage in self._memory.stages:
                metric.add_metric(
                    [stage.name], getattr(stage.group, attribute) if stage.group else 0
                )
            yield metric

    def _collect_memory(self) -> Iterator[Metric]:
        memory, retry = self._memory, self._memory.graphs.oom_retry
        usage = Gauge("keel_device_memory_bytes", "Device memory held", labels=["kind"])
        for kind, size_bytes in memory.get_usage().items():
            usage.add_metric([kind], size_bytes)
        yield usage
        yield Gauge("keel_device_budget_bytes", "Device memory budget", memory.budget_bytes)
        yield Gauge("keel_device_free_bytes", "Free device memory", memory.device.get_free_bytes())
        yield Counter("keel_memory_trims", "Trims after a failed allocation", retry.trim_count)
        yield Counter("keel_allocation_retries", "Retries after a trim", retry.retry_count)
