"""The few values that the processes of a server share through memory. Each has one writer."""

import json
import multiprocessing
import time
from pathlib import Path

from server.ipc.socket_directory import get_socket_path

SPAWN_CONTEXT = multiprocessing.get_context("spawn")
MAX_FRONTENDS = 64
MAX_REVISIONS_BYTES = 1 << 16  # enough for 400 Hub ids of 100 characters


class ProcessState:
    """The liveness of one child process."""

    def __init__(self) -> None:
        # The child writes these. Only a change of `heartbeat` has a meaning, not its value.
        self.heartbeat = SPAWN_CONTEXT.RawValue("d", 0.0)
        self.is_ready = SPAWN_CONTEXT.RawValue("b", False)  # reset while there is no child
        # The supervisor writes these.
        self.pid = SPAWN_CONTEXT.RawValue("i", 0)
        self.is_stalled = SPAWN_CONTEXT.RawValue("b", False)  # killed, but has not yet exited

    @property
    def is_available(self) -> bool:
        return bool(self.is_ready.value and not self.is_stalled.value)

    def send_heartbeat(self) -> None:
        self.heartbeat.value = time.monotonic()

    def mark_ready(self) -> None:
        self.send_heartbeat()  # first, because the timeout of a ready process is shorter
        self.is_ready.value = True


class EngineState(ProcessState):
    def __init__(self, socket_path: Path) -> None:
        super().__init__()
        self.socket_path = socket_path
        self.address = f"ipc://{socket_path}"


class SharedState:
    def __init__(self, socket_directory: Path, engine_count: int) -> None:
        self.socket_directory = socket_directory
        self.engines = [
            EngineState(get_socket_path(socket_directory, index)) for index in range(engine_count)
        ]
        self.frontends = [ProcessState() for _ in range(MAX_FRONTENDS)]
        self.start_time = int(time.time())
        self.restart_count = SPAWN_CONTEXT.RawValue("i", 0)
        # Engine 0 sets these once. It sets the budget last, which is 0 until then.
        self._revisions_json = SPAWN_CONTEXT.RawArray("c", MAX_REVISIONS_BYTES)
        self.engine_budget_bytes = SPAWN_CONTEXT.RawValue("q", 0)

    @property
    def is_loaded(self) -> bool:
        return all(engine.is_ready.value for engine in self.engines)

    def get_revisions(self) -> dict[str, str]:
        """Return the commit hash that every engine must load, by Hub id."""
        return json.loads(self._revisions_json.value or "{}")

    def set_revisions(self, revisions: dict[str, str]) -> None:
        self._revisions_json.value = json.dumps(revisions).encode()

    def get_process_ids(self) -> dict[str, int]:
        """Return the id of each started process, by its label in the metrics."""
        states: dict[str, ProcessState] = {
            f"engine-{index}" if index else "engine": state
            for index, state in enumerate(self.engines)
        }
        states |= {f"front-end-{index}": state for index, state in enumerate(self.frontends)}
        return {name: state.pid.value for name, state in states.items() if state.pid.value}
