"""`GET /metrics`: the sum of the engines' metrics, and process metrics that need no engine."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from server.ipc import messages
from server.ipc.engine_client import EngineClient
from server.ipc.errors import EngineError
from server.ipc.shared_state import SharedState

router = APIRouter()

SCRAPE_TIMEOUT_SECONDS = 5
DEVICE_WIDE_METRICS = {"keel_device_free_bytes"}  # not summed: the engines share one device


@router.get("/metrics")
async def get_metrics(request: Request) -> Response:
    """Scrape every engine, and answer in the Prometheus text format."""
    expositions = await asyncio.gather(*map(_scrape_engine, request.app.state.engine_pool.clients))
    aggregator = _MetricsAggregator(request.app.state.shared_state, expositions)
    body = await asyncio.to_thread(generate_latest, aggregator)
    return Response(body, media_type=CONTENT_TYPE_LATEST)


async def _scrape_engine(client: EngineClient) -> str:
    """Return the engine's metrics as text, or an empty string if it does not answer."""
    with contextlib.suppress(EngineError, TimeoutError), client.open_channel() as channel:
        client.send(messages.MetricsRequest(channel.id))
        reply = await asyncio.wait_for(channel.receive(), SCRAPE_TIMEOUT_SECONDS)
        assert isinstance(reply, messages.MetricsReply)
        return reply.text.decode()
    return ""


@dataclass(frozen=True)
class _MetricsAggregator:
    """A Prometheus collector over one scrape of each engine."""

    shared_state: SharedState
    expositions: list[str]

    def collect(self) -> Iterator[Metric]:
        is_up = all(self.expositions)
        if is_up:
            families_by_engine = map(text_string_to_metric_families, self.expositions)
            yield from map(_sum_metric_family, zip(*families_by_engine))
        restart_count = self.shared_state.restart_count.value
        yield GaugeMetricFamily("keel_engine_up", "Whether every engine answered", is_up)
        yield CounterMetricFamily("keel_engine_restarts", "Engine restarts", restart_count)
        yield self._collect_process_rss()

    def _collect_process_rss(self) -> Metric:
        family = GaugeMetricFamily("keel_process_rss_bytes", "Host memory", labels=["process"])
        for process_name, pid in self.shared_state.get_process_ids().items():
            with contextlib.suppress(psutil.NoSuchProcess):
                family.add_metric([process_name], psutil.Process(pid).memory_info().rss)
        return family


def _sum_metric_family(families: tuple[Metric, ...]) -> Metric:
    """Sum one family over the engines. They serve the same models, so their samples align."""
    total = families[0]
    if total.name not in DEVICE_WIDE_METRICS:
        total.samples = [
            samples[0]._replace(value=sum(sample.value for sample in samples))
            for samples in zip(*(family.samples for family in families))
        ]
    return total
