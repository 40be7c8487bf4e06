"""Starts the engine and front-end processes, and restarts those that exit or stall."""

import contextlib
import logging
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import wait

from models.config import DeviceProfile
from server.ipc.shared_state import SPAWN_CONTEXT, SharedState
from server.ipc.socket_directory import UnsafeDirectoryError, restore_socket_directory
from server.process import (
    DRAIN_TIMEOUT_SECONDS,
    exit_on_next_signal,
    get_usable_cpu_count,
    interrupt_on_signals,
    raise_open_file_limit,
    spawn,
)
from server.settings import Settings
from server.supervisor.child import Child, HeartbeatTimeouts
from server.supervisor.errors import ServerError
from server.supervisor.listener import create_listener
from server.supervisor.temporary_directory import create_socket_directory
from server.supervisor.watchdog import CrashLimiter, WatchdogClock

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.1
EXIT_GRACE_SECONDS = 3  # for a front end to exit after its drain timeout
LOAD_TIMEOUT_SECONDS = 900  # to download one block, load one model, or plan the memory
FRONTEND_TIMEOUTS = HeartbeatTimeouts(start_seconds=120, stall_seconds=30)
_WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def get_default_frontend_count(max_frontends: int) -> int:
    """Return half the usable CPUs, clamped to [1, max_frontends]."""
    return max(1, min(max_frontends, get_usable_cpu_count() // 2))


class Supervisor:
    """Owns the listening sockets and the child processes.

    Engines start at construction. Front ends start when an engine has reported how many of them
    suit its device.
    """

    def __init__(self, settings: Settings, shared_state: SharedState) -> None:
        self._settings = settings
        self._shared_state = shared_state
        # Without SO_REUSEPORT, binding fails if any process has the port, including another Keel.
        self._listeners = [create_listener(settings.host, settings.port, reuse_port=False)]
        self._port = self._listeners[0].getsockname()[1]
        self._report_reader, self._report_writer = SPAWN_CONTEXT.Pipe(duplex=False)
        self._clock = WatchdogClock()
        self._crash_limiter = CrashLimiter()
        load_seconds = max(LOAD_TIMEOUT_SECONDS, settings.stall_seconds or 0)
        # The device profile in an engine's first report replaces `stall_seconds`.
        self._engine_timeouts = HeartbeatTimeouts(
            start_seconds=load_seconds, stall_seconds=load_seconds
        )
        self.has_started = False  # True once every engine has loaded its models
        self._frontends: list[Child] = []
        self._engines = [self._start_engine(index) for index in range(len(shared_state.engines))]

    @property
    def url(self) -> str:
        host = _WILDCARD_TO_LOOPBACK.get(self._settings.host, self._settings.host)
        return f"http://[{host}]:{self._port}" if ":" in host else f"http://{host}:{self._port}"

    @property
    def _children(self) -> list[Child]:
        return [*self._frontends, *self._engines]

    def poll(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for a report or an exit, then restart failed processes.

        Raises ServerError if startup fails or the crash limit is reached.
        """
        sentinels = [child.process.sentinel for child in self._children]
        wait([self._report_reader, *sentinels], timeout_seconds)
        self._read_reports()
        self._restore_socket_directory()
        self._advance_watchdogs(self._clock.tick())
        for child in self._children:
            if not child.process.is_alive():
                self._restart_child(child)
        if self._shared_state.is_loaded and not self.has_started:
            self.has_started = True
            self._log_ready()

    def drain_frontends(self) -> None:
        """Stop accepting connections, and wait for the front ends to finish their requests."""
        exit_on_next_signal()
        for listener in self._listeners:
            listener.close()
        for frontend in self._frontends:
            frontend.process.terminate()
        deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS + EXIT_GRACE_SECONDS
        for frontend in self._frontends:
            frontend.process.join(max(0, deadline - time.monotonic()))

    def kill_children(self) -> None:
        for child in self._children:
            child.process.kill()
            child.process.join()

    def _start_engine(self, index: int) -> Child:
        arguments = self._settings, self._shared_state, index, self._report_writer
        spawn_engine = partial(spawn, "server.engine.loop", *arguments)
        state = self._shared_state.engines[index]
        return Child("engine", state, self._engine_timeouts, spawn_engine)

    def _start_frontend(self, index: int) -> Child:
        arguments = self._settings, self._shared_state, index, self._listeners[index]
        spawn_frontend = partial(spawn, "server.frontend.main", *arguments)
        state = self._shared_state.frontends[index]
        return Child("front end", state, FRONTEND_TIMEOUTS, spawn_frontend)

    def _start_frontends(self, max_frontends: int) -> None:
        frontend_count = self._settings.front_ends or get_default_frontend_count(max_frontends)
        if frontend_count > 1:
            # The kernel balances connections across SO_REUSEPORT sockets, but not across
            # processes that share one socket.
            self._listeners.pop().close()
            self._listeners = [
                create_listener(self._settings.host, self._port, reuse_port=True)
                for _ in range(frontend_count)
            ]
        self._frontends = [self._start_frontend(index) for index in range(frontend_count)]

    def _read_reports(self) -> None:
        """Read the engines' reports: a device profile, or the text of a startup error."""
        while self._report_reader.poll():
            match self._report_reader.recv():
                case DeviceProfile() as profile:
                    self._engine_timeouts.stall_seconds = (
                        self._settings.stall_seconds or profile.step_timeout_seconds
                    )
                    if not self._frontends:
                        self._start_frontends(profile.max_frontends)
                case reason if self.has_started:
                    log.error("The engine failed to restart: %s", reason)
                case reason:
                    raise ServerError(reason)

    def _restore_socket_directory(self) -> None:
        try:
            with contextlib.suppress(OSError):  # open connections still work; the next poll retries
                restore_socket_directory(self._shared_state.socket_directory)
        except UnsafeDirectoryError as error:
            raise ServerError(str(error)) from None

    def _advance_watchdogs(self, elapsed_seconds: float) -> None:
        for child in self._children:
            child.kill_if_stalled(elapsed_seconds)
        if all(child.watchdog.is_serving for child in self._children):
            self._crash_limiter.uptime_seconds += elapsed_seconds

    def _restart_child(self, child: Child) -> None:
        is_engine = child in self._engines
        if is_engine and not self.has_started:
            self._read_reports()  # its error report may have arrived since the last read
            raise ServerError(f"{child.describe_exit()} during startup")
        log.error("Process %d has ended: %s", child.process.pid, child.describe_exit())
        self._crash_limiter.record_crash()
        if is_engine:
            self._shared_state.restart_count.value += 1
        child.start()

    def _log_ready(self) -> None:
        header = ' -H "Authorization: Bearer $KEEL_API_KEY"' if self._settings.api_key else ""
        log.info("Ready at %s", self.url)
        log.info("Try: curl %s/v1/audio/transcriptions%s -F file=@speech.wav", self.url, header)


@contextlib.contextmanager
def run_supervisor(settings: Settings) -> Iterator[Supervisor]:
    """Start a server, and kill its processes on exit. The caller must call `poll` regularly."""
    raise_open_file_limit()
    with create_socket_directory(settings.engine_count) as socket_directory:
        supervisor = Supervisor(settings, SharedState(socket_directory, settings.engine_count))
        try:
            yield supervisor
        finally:
            supervisor.kill_children()


def run_server(settings: Settings) -> None:
    """Run a server until SIGINT, SIGTERM or SIGHUP, then drain it."""
    interrupt_on_signals()
    with contextlib.suppress(KeyboardInterrupt), run_supervisor(settings) as supervisor:
        try:
            while True:
                supervisor.poll(POLL_INTERVAL_SECONDS)
        except KeyboardInterrupt as interrupt:
            signal_name = str(interrupt) or "SIGINT"
            log.info("Received %s; draining for up to %d s", signal_name, DRAIN_TIMEOUT_SECONDS)
        finally:
            supervisor.drain_frontends()
    log.info("Stopped")
