"""An engine's only thread: it receives messages, runs a step, and sends the replies."""

import contextlib
import logging
import os
import signal
import time
from multiprocessing.connection import Connection

import msgspec
import zmq

from cuda_cache.cuda import open_device
from cuda_cache.memory import compute_budget
from server.engine.gc_scheduler import GcScheduler
from server.engine.loading import (
    STARTUP_ERRORS,
    LoadedModels,
    find_checkpoints,
    get_device_profile,
    load_models,
)
from server.engine.session_manager import SessionManager
from server.ipc import messages
from server.ipc.shared_state import EngineState, SharedState
from server.ipc.socket_directory import restore_socket_directory
from server.settings import Settings

log = logging.getLogger(__name__)

IDLE_POLL_TIMEOUT_MS = 250
MAX_RECEIVE_SECONDS = 0.005  # between two steps, so that many uploads cannot delay live streams
RECEIVE_TIME_FRACTION = 0.05  # of the previous step, if that is longer, as it is on a CPU
MAINTENANCE_INTERVAL_SECONDS = 1
FIRST_ENGINE_POLL_INTERVAL_SECONDS = 0.01


class Engine:
    def __init__(self, socket: zmq.Socket, loaded: LoadedModels) -> None:
        self._socket = socket
        self._graphs = loaded.memory.graphs
        self._executor = loaded.executor
        self._sessions = SessionManager(loaded)
        self._decode = msgspec.msgpack.Decoder(list[messages.Request]).decode
        self._encode = msgspec.msgpack.Encoder().encode

    def run(self, state: EngineState) -> None:
        """Serve until a device error. The heartbeat stops while the oldest step is unfinished."""
        gc_scheduler, is_busy, next_maintenance = GcScheduler(), False, 0.0
        step_seconds = 0.0
        state.mark_ready()
        while True:
            now = time.monotonic()
            state.heartbeat.value = self._executor.oldest_launch_time or now
            if not is_busy:
                self._socket.poll(IDLE_POLL_TIMEOUT_MS)
            self._receive_messages(max(MAX_RECEIVE_SECONDS, step_seconds * RECEIVE_TIME_FRACTION))
            self._wait_for_new_files(step_seconds * RECEIVE_TIME_FRACTION)
            self._sessions.grant_credits()
            step_start = time.monotonic()
            is_busy = self._executor.step(self._sessions.has_live_sessions)
            step_seconds = time.monotonic() - step_start
            self._send_replies()
            gc_scheduler.collect_if_due(now)
            if now >= next_maintenance:
                self._graphs.sweep()
                with contextlib.suppress(OSError, zmq.ZMQError):  # retried at the next interval
                    _bind_if_deleted(self._socket, state)
                next_maintenance = now + MAINTENANCE_INTERVAL_SECONDS

    def _wait_for_new_files(self, timeout_seconds: float) -> None:
        """Wait for the first chunk of each file that was just admitted.

        Otherwise a short file would wait for one step to be admitted, and for another to start.
        """
        new_files, deadline = self._sessions.pop_new_files(), time.monotonic() + timeout_seconds
        while any(file.is_waiting_for_audio for file in new_files):
            self._send_replies()
            remaining_ms = int(1000 * (deadline - time.monotonic()))
            if remaining_ms <= 0 or not self._socket.poll(remaining_ms):
                return
            self._receive_messages(MAX_RECEIVE_SECONDS)

    def _receive_messages(self, max_seconds: float) -> None:
        deadline = time.monotonic() + max_seconds
        while time.monotonic() < deadline:
            try:
                sender = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            batch = self._decode(self._socket.recv(copy=False).buffer)
            self._sessions.handle_messages(sender, batch)

    def _send_replies(self) -> None:
        for identity, frontend in self._sessions.frontends.items():
            if frontend.outbox:
                self._socket.send(identity, zmq.SNDMORE)
                self._socket.send(self._encode(frontend.outbox))
                frontend.outbox.clear()


def _create_socket(state: EngineState) -> zmq.Socket:
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.hwm = 0  # a ROUTER drops messages at its limit; credits bound the traffic instead
    socket.router_handover = True  # a restarted front end reuses its identity
    _bind_socket(socket, state)
    return socket


def _bind_socket(socket: zmq.Socket, state: EngineState) -> None:
    restore_socket_directory(state.socket_path.parent)
    socket.bind(state.address)


def _bind_if_deleted(socket: zmq.Socket, state: EngineState) -> None:
    """Without the socket's file, connections continue but a new front end cannot connect."""
    if not state.socket_path.exists():
        _bind_socket(socket, state)


def _load_engine_models(
    settings: Settings, shared: SharedState, index: int, supervisor: Connection
) -> LoadedModels:
    """Load with the revisions and the memory budget that engine 0 sets at its first start."""
    send_heartbeat = shared.engines[index].send_heartbeat
    while index > 0 and not shared.engine_budget_bytes.value:
        send_heartbeat()  # the watchdog of engine 0 bounds this wait
        time.sleep(FIRST_ENGINE_POLL_INTERVAL_SECONDS)
    device = open_device(settings.device)
    supervisor.send(get_device_profile(device))
    checkpoints = find_checkpoints(settings, device, shared.get_revisions(), send_heartbeat)
    if not shared.engine_budget_bytes.value:
        shared.set_revisions(checkpoints.get_revisions())
        shared.engine_budget_bytes.value = (
            compute_budget(device, settings.memory_limit) // settings.engine_count
        )
    engine_settings = settings.model_copy(update={"memory_limit": shared.engine_budget_bytes.value})
    return load_models(engine_settings, device, index, checkpoints, send_heartbeat)


def main(settings: Settings, shared: SharedState, index: int, supervisor: Connection) -> None:
    """Run engine `index`. It sends `supervisor` the device profile, and any startup error."""
    state = shared.engines[index]
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # front ends need the engine while they drain
    try:
        socket = _create_socket(state)
        Engine(socket, _load_engine_models(settings, shared, index, supervisor)).run(state)
    except STARTUP_ERRORS as error:
        supervisor.send(str(error))
    except Exception as error:
        log.exception("Engine: %s", error)
    os._exit(1)  # after a device error, interpreter shutdown hangs or aborts
