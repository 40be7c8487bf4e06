"""Starts a server, runs `keel bench` against it, and reports the server's metrics during the run.

    python -m benchmarks.serve_and_load "--model M --max-streams 3000" \
        "clips.jsonl --streams 3000 --seconds 60 --binary" "clips.jsonl --clients 64 --seconds 10"

Prints one JSON line for each set of `keel bench` flags. /metrics is scraped every second.
"""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.request import urlopen

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

KEEL_COMMAND = [sys.executable, "-m", "server"]


class RunningServer(NamedTuple):
    url: str
    process: psutil.Process  # the supervisor


def print_json(results):
    print(json.dumps(results), flush=True)


def to_mib(byte_count):
    return round(byte_count / 2**20)


def scrape_metrics(url):
    """Return each metric summed over its labels. A histogram bucket's name ends in its bound."""
    totals = Counter()
    with urlopen(f"{url}/metrics", timeout=30) as response:
        for family in text_string_to_metric_families(response.read().decode()):
            for sample in family.samples:
                totals[sample.name + sample.labels.get("le", "")] += sample.value
    return totals


@contextmanager
def run_server(flags, **settings):
    """Run `keel serve` on a free port with the string `flags`, and `settings` as variables."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    variables = {f"KEEL_{name.upper()}": str(value) for name, value in settings.items()}
    start_time = time.monotonic()
    process = subprocess.Popen(
        [*KEEL_COMMAND, "serve", f"--port={port}", *shlex.split(flags)], env=os.environ | variables
    )
    try:
        wait_until_healthy(url, process)
        startup_seconds = round(time.monotonic() - start_time, 1)
        print_json({"serve": flags, **settings, "seconds_to_ready": startup_seconds})
        yield RunningServer(url, psutil.Process(process.pid))
    finally:
        process.terminate()
        process.wait()


def wait_until_healthy(url, process):
    while process.poll() is None:
        with suppress(OSError), urlopen(f"{url}/health", timeout=5):
            return
        time.sleep(0.1)
    sys.exit(f"the server exited with code {process.returncode} during startup")


def get_child_cpu_seconds(process):
    cpu_times = [child.cpu_times() for child in process.children()]
    return np.array([times.user + times.system for times in cpu_times])


def run_bench(url, flags):
    command = [*KEEL_COMMAND, "bench", "--url", url, "--json", *shlex.split(flags)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def measure_workloads(server, workloads):
    """Run `keel bench` concurrently with each flag string in `workloads`, and return the results.

    The reports of all workloads but the first are listed under the key `beside`.
    """
    snapshots, scrape_latencies = [scrape_metrics(server.url)], []
    initial_cpu_seconds = get_child_cpu_seconds(server.process)
    with ThreadPoolExecutor() as executor:
        pending = futures = [executor.submit(run_bench, server.url, flags) for flags in workloads]
        while pending:
            pending = wait(futures, timeout=1).not_done
            start_time = time.monotonic()
            snapshots.append(scrape_metrics(server.url))
            scrape_latencies.append(time.monotonic() - start_time)
    results, *other_reports = (future.result() for future in futures)
    if other_reports:
        results["beside"] = other_reports
    cpu_seconds = sorted(map(round, get_child_cpu_seconds(server.process) - initial_cpu_seconds))
    return {
        **results,
        **summarize_metrics(snapshots),
        "slowest_scrape_ms": round(1000 * max(scrape_latencies)),
        "cpu_seconds_by_process": [seconds for seconds in cpu_seconds if seconds],
    }


def summarize_metrics(snapshots):
    """Summarize results of `scrape_metrics` that were taken one second apart."""

    def get_increase(name):
        return round(snapshots[-1][name] - snapshots[0][name])

    def get_range_mib(name):
        values = [snapshot[name] for snapshot in snapshots]
        return [to_mib(min(values)), to_mib(max(values))]

    cumulative_late_counts = [
        snapshot["keel_stream_lag_seconds_count"] - snapshot["keel_stream_lag_seconds_bucket0.1"]
        for snapshot in snapshots
    ]
    late_counts = enumerate(np.diff(cumulative_late_counts))
    return {
        "most_streams": max(snapshot["keel_streams_active"] for snapshot in snapshots),
        "over_100_ms_by_second": {second: int(count) for second, count in late_counts if count},
        "captures": get_increase("keel_graph_captures_total"),
        "replays": get_increase("keel_graph_replays_total"),
        "eager_steps": get_increase("keel_graph_misses_total"),
        "device_mib": get_range_mib("keel_device_memory_bytes"),
        "host_mib": get_range_mib("keel_process_rss_bytes"),
        "slots_left_in_use": snapshots[-1]["keel_slots_in_use"],
    }


def main(serve_flags, *workloads):
    with run_server(serve_flags) as server:
        for workload in workloads:
            print_json(measure_workloads(server, [workload]))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
