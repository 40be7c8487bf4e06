"""Distributes a benchmark's clients over worker processes, and starts them simultaneously."""

import math
import time

from server.commands.bench.clips import Clip
from server.commands.bench.config import BenchmarkConfig
from server.commands.bench.stats import BenchmarkStats
from server.ipc.shared_state import SPAWN_CONTEXT
from server.process import get_usable_cpu_count, raise_open_file_limit, spawn

WORKER_MODULE = "server.commands.bench.worker"
STREAMS_PER_WORKER = 750
UPLOAD_CLIENTS_PER_WORKER = 32
START_DELAY_SECONDS = 0.1  # for every worker to receive the start time


def run_benchmark(
    config: BenchmarkConfig, clips: list[Clip], requested_worker_count: int | None
) -> BenchmarkStats:
    """Run all clients to completion, and return their merged measurements."""
    raise_open_file_limit()
    worker_count = min(
        config.client_count, requested_worker_count or _get_default_worker_count(config)
    )
    pipes, workers, stats = [], [], BenchmarkStats()
    try:
        for worker_index in range(worker_count):
            parent_pipe, worker_pipe = SPAWN_CONTEXT.Pipe()
            client_indices = range(worker_index, config.client_count, worker_count)
            workers.append(spawn(WORKER_MODULE, config, clips, client_indices, worker_pipe))
            worker_pipe.close()
            pipes.append(parent_pipe)
        for pipe in pipes:
            pipe.recv()  # blocks until the worker's clients have connected
        start_time = time.monotonic() + START_DELAY_SECONDS
        for pipe in pipes:
            pipe.send(start_time)
        for pipe in pipes:
            stats.merge(pipe.recv())
    finally:
        for worker in workers:
            worker.kill()
    return stats


def _get_default_worker_count(config: BenchmarkConfig) -> int:
    """Return enough workers for the clients, up to half the usable CPUs."""
    clients_per_worker = STREAMS_PER_WORKER if config.is_live else UPLOAD_CLIENTS_PER_WORKER
    max_worker_count = max(1, get_usable_cpu_count() // 2)
    return min(math.ceil(config.client_count / clients_per_worker), max_worker_count)
