"""The committed haproxy.cfg and restart.sh, in front of two real servers."""

import contextlib
import getpass
import grp
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from tests.deploy.programs import (
    DOCKER_DIRECTORY,
    get_free_address,
    is_listening,
    require_programs,
    requires_deploy_tests,
    run_command,
    run_in_background,
)
from tests.support.clients import RealtimeClient, encode_wav
from tests.support.data import get_test_checkpoint, load_test_clips, make_silence
from tests.support.server import Server, wait_until

pytestmark = [requires_deploy_tests, require_programs("haproxy", "socat")]

RESTART_SCRIPT = DOCKER_DIRECTORY / "haproxy" / "restart.sh"
TRANSCRIPTIONS_PATH = "/v1/audio/transcriptions"


class ServerCluster:
    """HAProxy and two servers. `url` and `key` let RealtimeClient use it like a Server."""

    key = "secret"

    def __init__(self, exit_stack, runtime_directory):
        self._exit_stack, self._admin_socket_path = exit_stack, runtime_directory / "admin.sock"
        self.addresses = {name: get_free_address() for name in ("keel1", "keel2")}
        self.servers = {}
        for name in self.addresses:
            self.start_server(name)
        address = get_free_address()
        self.url = f"http://{address}"
        self.env = os.environ | {
            "KEEL_1": self.addresses["keel1"],
            "KEEL_2": self.addresses["keel2"],
            "PROXY_BIND": address,
            "PROXY_SOCKET": str(self._admin_socket_path),
            "PROXY_USER": getpass.getuser(),
            "PROXY_GROUP": grp.getgrgid(os.getgid()).gr_name,
        }
        config = DOCKER_DIRECTORY / "haproxy" / "haproxy.cfg"
        exit_stack.enter_context(run_in_background("haproxy", "-db", "-f", config, env=self.env))
        wait_until(lambda: is_listening(address) and self.get_server_states() == ["UP", "UP"])

    def start_server(self, name):
        port = self.addresses[name].partition(":")[2]  # the port in HAProxy's configuration
        server = Server(get_test_checkpoint("nemotron-en"), port=port, key=self.key)
        self.servers[name] = self._exit_stack.enter_context(server)

    def create_http_client(self, **options):
        """Return a client for the proxy that uses keep-alive and does not retry."""
        headers = {"Authorization": f"Bearer {self.key}"}
        options = {"timeout": 120, "trust_env": False} | options
        return httpx.Client(base_url=self.url, headers=headers, **options)

    def get_server_states(self):
        stats_csv = run_command(
            "socat", "-", f"UNIX-CONNECT:{self._admin_socket_path}", input="show stat files 4 -1\n"
        )
        return [row.split(",")[17] for row in stats_csv.split("\n") if row.startswith("files,")]

    def get_metric(self, name):
        return [server.get_metric(name) for server in self.servers.values()]

    def restart_server(self, name):
        """Run restart.sh with a command that, like `docker restart`, waits for the old process."""
        old_process = self.servers[name].process
        stop_command = f"kill {old_process.pid}; tail --pid={old_process.pid} -f /dev/null"
        with run_in_background(
            RESTART_SCRIPT, name, "sh", "-c", stop_command, env=self.env
        ) as script:
            assert old_process.wait(120) == 0
            self.start_server(name)
            assert script.wait(30) == 0


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as exit_stack:
        yield ServerCluster(exit_stack, tmp_path)


@pytest.fixture(scope="module")
def clip():
    return load_test_clips()[3]


def post_file(client, file):
    return client.post(TRANSCRIPTIONS_PATH, files={"file": ("upload", file)})


def post_file_slowly(client, file, duration_seconds):
    request = httpx.Request("POST", client.base_url, files={"file": ("upload", file)})

    def generate_body():
        for part in np.array_split(np.frombuffer(request.read(), np.uint8), 20):
            time.sleep(duration_seconds / 20)
            yield part.tobytes()

    return client.post(TRANSCRIPTIONS_PATH, content=generate_body(), headers=request.headers)


def test_new_streams_go_to_server_with_fewest_streams(cluster, clip):
    def open_streams(count):
        return [exit_stack.enter_context(RealtimeClient(cluster)) for _ in range(count)]

    with contextlib.ExitStack() as exit_stack:
        clients = open_streams(6)
        assert cluster.get_metric("keel_streams_active") == [3, 3]
        for client in clients[::2]:
            client.socket.close()
        wait_until(lambda: sorted(cluster.get_metric("keel_streams_active")) == [0, 3])
        clients = clients[1::2] + open_streams(3)
        assert cluster.get_metric("keel_streams_active") == [3, 3]
        for client in clients:
            client.configure()
            assert client.transcribe_turn(clip.samples)["transcript"] == clip.text


def test_uploads_on_one_keep_alive_connection_are_balanced(cluster, clip):
    with cluster.create_http_client() as client:
        responses = [post_file(client, clip.path.read_bytes()) for _ in range(10)]
    assert {response.json()["text"] for response in responses} == {clip.text}
    assert len({response.extensions["network_stream"] for response in responses}) == 1
    processed_seconds = cluster.get_metric("keel_audio_seconds_total")
    assert min(processed_seconds) > sum(processed_seconds) / 3


def test_new_requests_succeed_immediately_after_one_server_is_killed(cluster, clip):
    cluster.servers["keel1"].process.kill()
    wait_until(lambda: not is_listening(cluster.addresses["keel1"]), interval=0.01)
    with (
        cluster.create_http_client() as http_client,
        RealtimeClient(cluster) as first_client,
        RealtimeClient(cluster) as second_client,
    ):
        for _ in range(4):
            assert post_file(http_client, clip.path.read_bytes()).json()["text"] == clip.text
        for client in (first_client, second_client):
            client.configure()
            assert client.transcribe_turn(clip.samples)["transcript"] == clip.text

    wait_until(lambda: cluster.get_server_states() == ["DOWN", "UP"])
    result = subprocess.run([RESTART_SCRIPT, "keel2", "true"], env=cluster.env, capture_output=True)
    assert result.returncode == 1 and b"no other Keel is up" in result.stderr
    cluster.start_server("keel1")
    wait_until(lambda: cluster.get_server_states() == ["UP", "UP"])


def test_new_streams_avoid_server_with_dead_engine(cluster):
    server = cluster.servers["keel1"]
    server.get_engine_process().kill()
    wait_until(lambda: not server.is_healthy(), interval=0.01)
    with RealtimeClient(cluster), RealtimeClient(cluster), RealtimeClient(cluster):
        assert cluster.get_metric("keel_engine_restarts_total") == [1, 0]
        assert cluster.servers["keel2"].get_metric("keel_streams_active") == 3


def test_client_disconnect_aborts_file_request(cluster):
    six_hour_file = encode_wav(make_silence(6 * 3600), format="FLAC")
    with cluster.create_http_client(timeout=1) as client, pytest.raises(httpx.ReadTimeout):
        post_file(client, six_hour_file)
    wait_until(lambda: cluster.get_metric("keel_files_active") == [0, 0])
    assert sum(cluster.get_metric("keel_audio_seconds_total")) < 3 * 3600


def test_restart_script_exits_1_for_unknown_server_or_failed_command(cluster):
    for name, command, expected_error in [
        ("keel9", "true", b"No such"),
        ("keel1", "false", b"failed"),
    ]:
        result = subprocess.run(
            [RESTART_SCRIPT, name, command], env=cluster.env, capture_output=True
        )
        assert result.returncode == 1 and expected_error in result.stderr
    assert cluster.get_server_states() == ["DRAIN", "UP"]


def test_rolling_restart_fails_no_file_request(cluster, clip):
    small_file = clip.path.read_bytes()
    # Over 100 times the size of HAProxy's buffer.
    large_file = encode_wav(np.concatenate([clip.samples, make_silence(60)])).read()
    stop_event = threading.Event()

    def post_until_stopped(file, **options):
        with cluster.create_http_client(**options) as client:
            responses = []
            while not stop_event.is_set():
                responses.append(post_file(client, file))
            return responses

    def post_beyond_drain_timeout():
        with cluster.create_http_client() as client:
            return [post_file_slowly(client, large_file, duration_seconds=35)]

    with (
        ThreadPoolExecutor(8) as executor,
        RealtimeClient(cluster) as first_client,
        RealtimeClient(cluster) as second_client,
    ):
        upload_futures = [executor.submit(post_beyond_drain_timeout) for _ in range(2)]
        wait_until(lambda: cluster.get_metric("keel_files_active") == [1, 1])
        for client in (first_client, second_client):  # each stays inside an uncommitted turn
            client.configure()
            client.send_audio(clip.samples)
        upload_futures += [
            executor.submit(post_until_stopped, file)
            for file in (small_file, small_file, large_file)
        ]
        no_keep_alive = httpx.Limits(max_keepalive_connections=0)
        upload_futures += [executor.submit(post_until_stopped, small_file, limits=no_keep_alive)]
        try:
            for name in ("keel1", "keel2"):
                cluster.restart_server(name)
            wait_until(lambda: all(cluster.get_metric("keel_audio_seconds_total")))
        finally:
            stop_event.set()
        for client in (first_client, second_client):
            assert client.wait_for_event("completed")["transcript"] == clip.text
            with pytest.raises(ConnectionClosed, match="1001"):
                client.read_until_closed()

    responses = [response for future in upload_futures for response in future.result()]
    print(f"{len(responses)} requests")
    assert {response.status_code for response in responses} == {200}
    assert {response.json()["text"] for response in responses} == {clip.text}
    with RealtimeClient(cluster), RealtimeClient(cluster):
        assert cluster.get_metric("keel_streams_active") == [1, 1]
