"""Two engines on one device must behave as a single server."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from websockets.exceptions import InvalidStatus

from server.settings import Settings
from tests.models.loading.mock_hub import REPO_ID, run_mock_hub
from tests.support.clients import RealtimeClient
from tests.support.data import get_test_checkpoint, load_test_clips
from tests.support.server import Server, wait_until


@pytest.fixture(scope="module")
def hub():
    paths = Path(get_test_checkpoint("nemotron-en")).iterdir()
    with run_mock_hub({path.name: path.read_bytes() for path in paths}) as hub:
        yield hub


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("hub_cache")


@pytest.fixture(scope="module")
def server(hub, hub_cache):
    env = {"HF_HUB_CACHE": str(hub_cache), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    env |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    settings = {"engines": 2, "front_ends": 1, "max_streams": 3, "memory_limit": "2GiB"}
    with Server(REPO_ID, env=os.environ | env, **settings) as server:
        yield server


def transcribe_clip(client, clip):
    client.configure()
    return client.transcribe_turn(clip.samples)["transcript"]


def test_engines_share_limits_and_sum_their_metrics(server):
    clips = load_test_clips()[:3]
    with ExitStack() as stack:
        clients = [stack.enter_context(RealtimeClient(server)) for _ in clips]
        assert server.get_metric("keel_refusals_total") == 0
        with pytest.raises(InvalidStatus) as rejection:
            RealtimeClient(server)
        assert b"limit of 3 streams" in rejection.value.response.body
        assert list(map(transcribe_clip, clients, clips)) == [clip.text for clip in clips]
        metric_names = ("streams_active", "streams_limit", "refusals_total", "device_budget_bytes")
        assert [server.get_metric(f"keel_{name}") for name in metric_names] == [3, 3, 1, 2 << 30]
        total_seconds = sum(clip.entry["seconds"] for clip in clips)
        assert server.get_metric("keel_audio_seconds_total") == pytest.approx(
            total_seconds, abs=0.1
        )
    wait_until(server.is_idle)


def test_engine_crash_does_not_affect_streams_of_other_engine(server):
    clip = load_test_clips()[3]
    with (
        RealtimeClient(server) as first_engine_client,
        RealtimeClient(server),
        RealtimeClient(server) as second_engine_client,
    ):
        server.get_child_processes()[1].kill()
        assert second_engine_client.wait_for_event("error")["error"]["code"] == "engine_unavailable"
        assert (server.is_healthy(), server.get_metric("keel_engine_up")) == (True, 0)
        assert transcribe_clip(first_engine_client, clip) == clip.text
        wait_until(lambda: server.get_metric("keel_engine_up"), timeout=120)
        with RealtimeClient(server) as new_client:
            assert transcribe_clip(new_client, clip) == clip.text
    assert server.get_metric("keel_device_budget_bytes") == 2 << 30


def test_other_engine_serves_new_clients_until_restart_with_same_revision(server, hub, hub_cache):
    def find_new_engine():
        return set(server.get_child_processes()) - initial_processes

    clip, initial_revision = load_test_clips()[3], hub.latest_revision
    hub.latest_revision = "2" * 40
    initial_processes = set(server.get_child_processes())
    server.get_child_processes()[0].kill()  # the engine that the front end prefers
    [new_engine] = wait_until(find_new_engine)
    new_engine.suspend()
    try:
        assert server.http.get("/v1/models").status_code == 200
        assert server.post(clip.path.read_bytes()).json()["text"] == clip.text
        with RealtimeClient(server) as client:
            assert transcribe_clip(client, clip) == clip.text
        assert server.get_metric("keel_engine_up") == 0
    finally:
        new_engine.resume()
    wait_until(lambda: server.get_metric("keel_engine_up"), timeout=120)
    assert [path.name for path in hub_cache.glob("*/snapshots/*")] == [initial_revision]


@pytest.mark.parametrize(
    ("max_streams", "chunk_ms", "expected_count"), [(None, 80, 1), (3200, None, 1), (2000, 80, 2)]
)
def test_default_engine_count_depends_on_configured_load(max_streams, chunk_ms, expected_count):
    assert Settings(max_streams=max_streams, chunk_ms=chunk_ms).engine_count == expected_count
