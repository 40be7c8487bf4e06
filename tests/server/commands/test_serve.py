import pytest

from tests.server.commands.keel_process import run_keel
from tests.support.data import WHISPER_TINY, get_test_checkpoint

REQUIRED_METRIC_NAMES = {
    "keel_allocation_retries_total",
    "keel_audio_seconds_total",
    "keel_device_memory_bytes",
    "keel_engine_restarts_total",
    "keel_graph_captures_total",
    "keel_graph_evictions_total",
    "keel_graph_pool_bytes",
    "keel_graph_replays_total",
    "keel_memory_trims_total",
    "keel_process_rss_bytes",
    "keel_slots_in_use",
    "keel_slots_total",
    "keel_stream_lag_seconds_count",
    "keel_streams_active",
}


def test_serve_logs_memory_plan_capacity_and_example_request(server):
    for expected in ("Memory plan: ", "Capacity: 8 live streams", f"curl {server.url}/v1/audio"):
        assert expected in server.log


def test_serve_exports_required_metrics(server):
    assert {sample.name for sample in server.get_metric_samples()} >= REQUIRED_METRIC_NAMES


def test_serve_on_port_in_use_prints_one_error_line(server):
    result = run_keel("serve", "--port", server.url.rpartition(":")[2])
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("keel: cannot listen on 127.0.0.1")


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (["--model", "./no/such/directory"], "no/such/directory is not a "),
        (["--model", WHISPER_TINY, "--memory-limit", "50MiB"], "not enough memory"),
        (
            ["--model", get_test_checkpoint("nemotron-3.5"), "--chunk-ms", 160],
            "[80, 320, 560, 1120]",
        ),
        (["--device", "cuda:99"], "no device cuda:99"),
        (["--host", "0.0.0.0"], "--api-key"),
    ],
)
@pytest.mark.usefixtures("shared_server")  # caches Whisper, so that no download bar is printed
def test_serve_startup_failure_prints_one_error_line(flags, expected_error):
    result = run_keel("serve", "--port=0", *flags)
    assert result.returncode == 1
    [line] = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert line.startswith("keel: ")
    assert expected_error in line
