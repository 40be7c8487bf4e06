"""Summarizes and prints the results of a benchmark run."""

import json
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from server.commands.bench.config import BenchmarkConfig
from server.commands.bench.stats import BenchmarkStats
from server.commands.bench.wer import compute_wer

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


def build_report(
    config: BenchmarkConfig, stats: BenchmarkStats, reference_language: str | None
) -> dict[str, Any]:
    """Return the results under the keys that `keel bench --json` prints."""
    if config.is_live:
        latency_results = {
            "streams": config.stream_count,
            "lag_ms": _compute_percentiles_ms(stats.delta_latencies),
            "end_of_turn_to_final_ms": _compute_percentiles_ms(stats.final_latencies),
            "generator_slip_ms": _compute_percentiles_ms(stats.send_delays),
        }
    else:
        latency_results = {
            "clients": config.upload_client_count,
            "response_ms": _compute_percentiles_ms(stats.final_latencies),
        }
    throughput = stats.audio_seconds / max(stats.elapsed_seconds, 1e-9)
    wer = compute_wer(stats.transcript_pairs, reference_language)
    return latency_results | {
        "elapsed_seconds": round(stats.elapsed_seconds, 2),
        "audio_seconds": round(stats.audio_seconds, 1),
        "audio_seconds_per_second": round(throughput, 1),
        "generator_cpu_seconds": round(stats.cpu_seconds, 1),
        "wer_percent": None if wer is None else round(100 * wer, 2),
        "failures": dict(stats.failures),
    }


def print_report(report: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    table = Table(show_header=False, box=None)
    for name, value in report.items():
        table.add_row(name.replace("_", " "), Text(_format_value(value)))
    Console().print(table)


def _compute_percentiles_ms(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    milliseconds = np.percentile(seconds, list(PERCENTILES.values())) * 1000
    return dict(zip(PERCENTILES, milliseconds.round(1).tolist())) | {"n": len(seconds)}


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {item}" for key, item in value.items()) or "none"
    return "-" if value is None else str(value)
