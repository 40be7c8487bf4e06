"""A real server on a real GPU that runs out of memory."""

import contextlib
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.clients import RealtimeClient
from tests.support.data import get_test_checkpoint, load_test_clips, normalize_words
from tests.support.devices import occupy_gpu_memory
from tests.support.server import KEEL_COMMAND, Server, make_fault_injection_env, wait_until

pytestmark = pytest.mark.gpu

MODELS = ("nemotron-en", "qwen3-asr")
MIB = 1 << 20


@pytest.fixture(scope="module")
def server():
    initial_used_bytes = torch.cuda.device_memory_used()
    settings = {"graph_idle_seconds": 1, "memory_limit": "12GiB", "front_ends": 1}
    checkpoints = map(get_test_checkpoint, MODELS)
    with Server(*checkpoints, env=make_fault_injection_env(), **settings) as server:
        server.initial_used_bytes = initial_used_bytes
        yield server


def wait_for_graph_eviction(server):
    wait_until(lambda: server.get_metric("keel_graph_pool_bytes") == 0)


def post_clips(server):
    """Post clips to both models at once, check each response, and return the set of statuses."""

    def post_clip(clip, model):
        response = server.post(clip.path.read_bytes(), model=model)
        if response.status_code == 200:
            assert normalize_words(response.json()["text"]) == normalize_words(clip.text)
        else:
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        return response.status_code

    requests = [(clip, model) for model in MODELS for clip in load_test_clips()[:8]]
    with ThreadPoolExecutor(len(requests)) as pool:
        return set(pool.map(post_clip, *zip(*requests)))


def get_memory_usage(server):
    """Return the server's device memory in bytes, by its own metric and by the driver."""
    driver_bytes = torch.cuda.device_memory_used() - server.initial_used_bytes
    return server.get_metric("keel_device_memory_bytes"), driver_bytes


def test_idle_server_frees_its_graphs_and_the_metric_matches_the_driver(server):
    assert post_clips(server) == {200}
    busy_metric_bytes, busy_driver_bytes = get_memory_usage(server)
    wait_for_graph_eviction(server)
    idle_metric_bytes, idle_driver_bytes = get_memory_usage(server)
    assert busy_driver_bytes - idle_driver_bytes > 200 * MIB
    assert abs(busy_metric_bytes - busy_driver_bytes) < 64 * MIB
    assert abs(idle_metric_bytes - idle_driver_bytes) < 64 * MIB


@contextlib.contextmanager
def limit_allocator(server):
    server.get_engine_process().send_signal(signal.SIGUSR2)
    yield
    server.get_engine_process().send_signal(signal.SIGUSR2)


@pytest.mark.parametrize(
    ("cause_shortage", "expected_status"),
    [
        pytest.param(lambda server: occupy_gpu_memory(0), 200, id="full"),
        pytest.param(lambda server: occupy_gpu_memory(150 * MIB), 200, id="nearly full"),
        pytest.param(limit_allocator, 503, id="allocator limit"),
    ],
)
def test_memory_shortage_loses_no_live_speech_and_graphs_return(
    server, cause_shortage, expected_status
):
    clip = load_test_clips()[8]
    with RealtimeClient(server) as first, RealtimeClient(server) as second:
        for client, model in zip((first, second), MODELS):
            client.configure(model=model)
            client.send_audio(clip.samples[:50_000])
            client.wait_for_event("delta")
        wait_for_graph_eviction(server)  # so that every step must allocate
        miss_count = server.get_metric("keel_graph_misses_total")
        with cause_shortage(server):
            for client in (first, second):
                client.send_audio(clip.samples[50_000:])
                client.send("commit")
            assert max(post_clips(server)) == expected_status
            assert server.get_metric("keel_graph_misses_total") > miss_count
        for client in (first, second):
            transcript = client.wait_for_event("completed")["transcript"]
            assert normalize_words(transcript) == normalize_words(clip.text)

    def is_replaying_graphs():
        eager_count = server.get_metric("keel_graph_misses_total")
        statuses = post_clips(server)
        return statuses == {200} and server.get_metric("keel_graph_misses_total") == eager_count

    wait_until(is_replaying_graphs)
    assert server.get_metric("keel_engine_restarts_total") == 0


def test_serve_on_a_full_device_exits_with_a_one_line_error():
    command = [*KEEL_COMMAND, "serve", "--port=0", f"--model={get_test_checkpoint('nemotron-en')}"]
    with occupy_gpu_memory(free_bytes=1500 * MIB):
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "not enough memory" in result.stderr
    assert "Traceback" not in result.stderr
