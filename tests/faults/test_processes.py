"""Crashes, stalls and shutdown of the server's processes."""

import shutil
import signal
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.clients import RealtimeClient, encode_wav
from tests.support.data import (
    concatenate_clips,
    get_test_checkpoint,
    load_test_clips,
    make_silence,
    normalize_words,
)
from tests.support.disconnects import send_tcp_reset
from tests.support.server import Server, make_fault_injection_env, wait_until

ENGINE_FAULT_SIGNALS = [
    signal.SIGKILL,
    signal.SIGSTOP,
    pytest.param(signal.SIGUSR1, marks=pytest.mark.gpu),
]
ENGINE_STALL_SECONDS = 2
FRONTEND_STALL_SECONDS = 4
KEEL_WITH_SHORT_TIMEOUT = f"""
from server.commands.cli import app
from server.supervisor.main import FRONTEND_TIMEOUTS
FRONTEND_TIMEOUTS.stall_seconds = {FRONTEND_STALL_SECONDS}
app()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with short watchdog timeouts, and a TMPDIR that is too long for a socket path."""
    env = make_fault_injection_env() | {"TMPDIR": str(tmp_path_factory.mktemp("x" * 97))}
    settings = {"stall_seconds": ENGINE_STALL_SECONDS, "front_ends": 1}
    command = [sys.executable, "-c", KEEL_WITH_SHORT_TIMEOUT]
    with patch("tests.support.server.KEEL_COMMAND", command):
        server = Server(get_test_checkpoint("nemotron-en"), env=env, **settings)
    with server:
        yield server


@pytest.fixture
def _default_sighup_handler():
    """Undo nohup, because a server inherits an ignored SIGHUP."""
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous_handler)


def delete_socket_directory(server):
    """Delete the directory of the engine's socket, as a cleaner would, and return its path."""
    connections = server.get_engine_process().net_connections("unix")
    [directory] = {Path(connection.laddr).parent for connection in connections if connection.laddr}
    assert directory.name.startswith("keel-")
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    shutil.rmtree(directory, ignore_errors=True)  # the server may recreate the socket meanwhile
    return directory


def test_pause_of_whole_server_kills_no_process(server):
    clip, children = load_test_clips()[3], server.get_child_processes()
    processes = [psutil.Process(server.process.pid), *children]
    with RealtimeClient(server) as client:
        client.configure()
        client.send_audio(clip.samples)
        for process in processes:
            process.suspend()
        time.sleep(max(ENGINE_STALL_SECONDS, FRONTEND_STALL_SECONDS) + 0.5)
        for process in processes:
            process.resume()
            time.sleep(0.1)  # the supervisor polls before any child can send a heartbeat
        assert server.is_healthy()
        client.send("commit")
        assert client.wait_for_event("completed")["transcript"] == clip.text
    assert server.get_child_processes() == children


def test_hung_frontend_is_replaced_even_after_socket_directory_is_deleted(server):
    clip, engine = load_test_clips()[3], server.get_engine_process()
    [frontend] = set(server.get_child_processes()) - {engine}
    directory = delete_socket_directory(server)
    frontend.suspend()
    wait_until(lambda: not frontend.is_running(), timeout=120)
    wait_until(server.is_healthy)
    assert server.post(clip.path.read_bytes()).json()["text"] == clip.text
    assert f"the front end made no progress for {FRONTEND_STALL_SECONDS} s" in server.log
    assert engine.is_running()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "fault_signal", ENGINE_FAULT_SIGNALS, ids=["killed", "stalled", "sticky CUDA error"]
)
def test_engine_fault_fails_pending_requests_and_restarts_engine(server, fault_signal):
    clip = load_test_clips()[3]
    initial_restarts = server.get_metric("keel_engine_restarts_total")
    with RealtimeClient(server) as client, ThreadPoolExecutor() as executor:
        client.configure()
        client.send_audio(clip.samples)
        upload_future = executor.submit(
            server.post, encode_wav(make_silence(3 * 3600), format="FLAC")
        )
        wait_until(lambda: server.get_metric("keel_slots_in_use") > 1)
        delete_socket_directory(server)  # the restart must not depend on it
        server.get_engine_process().send_signal(fault_signal)

        assert client.wait_for_event("error")["error"]["code"] == "engine_unavailable"
        with pytest.raises(ConnectionClosed, match="1011"):
            client.read_until_closed()
        response = upload_future.result()
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert server.http.get("/health").status_code == 503
    assert server.get_metric("keel_engine_up") == 0
    wait_until(server.is_healthy, timeout=120)
    assert server.post(clip.path.read_bytes()).json()["text"] == clip.text
    assert server.get_metric("keel_engine_restarts_total") == initial_restarts + 1


@pytest.mark.usefixtures("_default_sighup_handler")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
def test_shutdown_signal_drains_streams_and_uploads_before_exit(signal_name):
    clips = load_test_clips()[:10] * 6
    with Server(get_test_checkpoint("nemotron-en")) as server, ThreadPoolExecutor() as executor:
        with (
            RealtimeClient(server) as manual_commit_client,
            RealtimeClient(server) as vad_client,
            RealtimeClient(server) as idle_client,
        ):
            for client in (manual_commit_client, vad_client):
                client.configure(vad=client is vad_client)
                client.send_audio(clips[3].samples)
                client.update()
                client.wait_for_event("updated")
            upload_future = executor.submit(server.post, encode_wav(concatenate_clips(clips)[0]))
            wait_until(
                lambda: server.get_metric("keel_audio_seconds_total") > 20 or upload_future.done()
            )
            # Both systemd and a closing terminal signal every process.
            for process in [server.process, *server.get_child_processes()]:
                process.send_signal(signal.Signals[signal_name])
            wait_until(lambda: f"Received {signal_name}; draining" in server.log)
            server.process.send_signal(signal.SIGHUP)  # it must not cut the drain short

            for client in (manual_commit_client, vad_client):
                assert client.wait_for_event("completed")["transcript"] == clips[3].text
            for client in (manual_commit_client, vad_client, idle_client):
                with pytest.raises(ConnectionClosed, match="1001"):
                    client.read_until_closed()
        uploaded_words = normalize_words(upload_future.result().json()["text"])
        assert uploaded_words[-3:] == normalize_words(clips[-1].text)[-3:]
        assert server.process.wait(30) == 0


def test_disconnect_during_shutdown_logs_no_traceback():
    with Server(get_test_checkpoint("nemotron-en")) as server, RealtimeClient(server) as client:
        engine = server.get_engine_process()
        # The engine's response and its shutdown message then both arrive after the disconnect.
        engine.suspend()
        client.send("clear")
        client.configure()
        server.process.terminate()
        wait_until(lambda: not server.is_healthy())
        send_tcp_reset(client)
        engine.resume()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_killed_supervisor_leaves_no_orphan_process():
    def has_exited(child):
        return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE

    with Server(get_test_checkpoint("nemotron-en"), front_ends=2) as server:
        children = server.get_child_processes()
        server.process.kill()
        assert len(children) == 3
        wait_until(lambda: all(map(has_exited, children)))


def test_supervisor_exits_after_five_engine_crashes():
    killed_engines = set()

    def kill_new_engines_and_check_exit():
        for child in set(server.get_child_processes()) - {frontend} - killed_engines:
            child.kill()
            killed_engines.add(child)
        return server.process.poll() is not None

    with Server(get_test_checkpoint("nemotron-en"), front_ends=1) as server:
        frontend = server.get_child_processes()[1]
        wait_until(kill_new_engines_and_check_exit)
        assert (server.process.returncode, len(killed_engines)) == (1, 5)
