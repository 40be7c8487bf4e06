"""The supervisor with children that only sleep, and a clock that advances 100 s at each poll."""

import multiprocessing
import time

import pytest

from server.settings import Settings
from server.supervisor import main
from server.supervisor.errors import ServerError
from server.supervisor.watchdog import MAX_CRASHES, WatchdogClock
from tests.support.server import wait_until

TICK_SECONDS = 100


@pytest.fixture
def processes(monkeypatch):
    """The child processes that have been spawned, in order."""
    processes = []

    def spawn_sleeping_process(*_):
        processes.append(multiprocessing.get_context("fork").Process(target=time.sleep, args=[120]))
        processes[-1].start()
        return processes[-1]

    monkeypatch.setattr(main, "spawn", spawn_sleeping_process)
    return processes


@pytest.fixture
def supervisor(monkeypatch, processes):
    monkeypatch.setattr(WatchdogClock, "tick", lambda _: TICK_SECONDS)
    with main.run_supervisor(Settings(port=0)) as supervisor:
        yield supervisor


@pytest.fixture
def engine_state(supervisor):
    return supervisor._shared_state.engines[0]


def poll_until_error(supervisor):
    wait_until(lambda: supervisor.poll(0), interval=0.001)


def poll_with_heartbeats(supervisor, state, seconds):
    for _ in range(seconds // TICK_SECONDS):
        state.send_heartbeat()
        supervisor.poll(0)


def test_hung_load_at_startup_raises_server_error(supervisor):
    with pytest.raises(ServerError, match="engine made no progress for 900 s during startup"):
        poll_until_error(supervisor)


def test_slow_load_with_progress_outlasts_load_timeout(supervisor, engine_state):
    poll_with_heartbeats(supervisor, engine_state, 10 * main.LOAD_TIMEOUT_SECONDS)
    assert not engine_state.is_stalled.value


def test_restarts_that_each_outlast_crash_window_reach_crash_limit(
    supervisor, engine_state, processes
):
    engine_state.mark_ready()
    with pytest.raises(ServerError, match="5 processes crashed"):
        poll_until_error(supervisor)
    assert len(processes) == MAX_CRASHES


def test_crashes_separated_by_uptime_never_reach_crash_limit(supervisor, engine_state, processes):
    for _ in range(2 * MAX_CRASHES):
        engine_state.mark_ready()
        poll_with_heartbeats(supervisor, engine_state, TICK_SECONDS)
        processes[-1].kill()
        processes[-1].join()
        supervisor.poll(0)
    assert len(processes) == 2 * MAX_CRASHES + 1


def test_socket_directory_replaced_by_public_one_raises_server_error(supervisor, engine_state):
    directory = engine_state.socket_path.parent
    directory.rmdir()
    directory.mkdir()
    directory.chmod(0o777)
    with pytest.raises(ServerError, match="is not private"):
        supervisor.poll(0)


@pytest.mark.parametrize(("cpu_count", "expected"), [(1, 1), (6, 3), (64, 8)])
def test_default_frontend_count_is_half_of_cpus_up_to_limit(monkeypatch, cpu_count, expected):
    monkeypatch.setattr(main, "get_usable_cpu_count", lambda: cpu_count)
    assert main.get_default_frontend_count(max_frontends=8) == expected
    assert main.get_default_frontend_count(max_frontends=1) == 1
