"""One engine or front-end process, across its restarts."""

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess

from server.ipc.shared_state import ProcessState
from server.supervisor.watchdog import Watchdog


@dataclass(kw_only=True)
class HeartbeatTimeouts:
    start_seconds: float  # until the process is ready
    stall_seconds: float  # afterwards


class Child:
    """Starts a process by calling `spawn_process`. `role` names it in messages."""

    def __init__(
        self,
        role: str,
        state: ProcessState,
        timeouts: HeartbeatTimeouts,
        spawn_process: Callable[[], BaseProcess],
    ) -> None:
        self._role = role
        self._state = state
        self._timeouts = timeouts
        self._spawn_process = spawn_process
        self.start()

    def start(self) -> None:
        """Spawn the process. Its predecessor must have exited."""
        self._state.is_ready.value = self._state.is_stalled.value = False
        self.watchdog = Watchdog(self._state)
        self.process = self._spawn_process()
        self._state.pid.value = self.process.pid

    def kill_if_stalled(self, elapsed_seconds: float) -> None:
        """Advance the watchdog, and send SIGKILL if it expires.

        This does not wait for the exit, which a blocked driver or file system can delay.
        """
        timeout_seconds = self._get_timeout_seconds()  # first: the process may become ready now
        self.watchdog.advance(elapsed_seconds)
        if self.watchdog.seconds_since_heartbeat > timeout_seconds:
            self._state.is_stalled.value = True
            self.process.kill()

    def describe_exit(self) -> str:
        if self._state.is_stalled.value:
            return f"the {self._role} made no progress for {self._get_timeout_seconds():g} s"
        return f"the {self._role} exited with code {self.process.exitcode}"

    def _get_timeout_seconds(self) -> float:
        is_ready = self._state.is_ready.value
        return self._timeouts.stall_seconds if is_ready else self._timeouts.start_seconds
