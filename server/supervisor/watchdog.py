"""Detects hung processes and crash loops, by a clock that stops while the server is paused."""

import time
from collections import deque

from server.ipc.shared_state import ProcessState
from server.supervisor.errors import ServerError

MAX_TICK_SECONDS = 0.25  # over twice the supervisor's poll interval
MAX_RESPONSIVE_SECONDS = 5  # without a heartbeat, for a process to count as serving
# The server exits after MAX_CRASHES crashes within CRASH_WINDOW_SECONDS of uptime.
MAX_CRASHES = 5
CRASH_WINDOW_SECONDS = 300


class WatchdogClock:
    """Measures the time between polls, without the time in which the supervisor did not run.

    `time.monotonic` advances during SIGSTOP, a cgroup freeze or a VM migration, in which no child
    can send a heartbeat either.
    """

    def __init__(self) -> None:
        self._last_tick_time = time.monotonic()

    def tick(self) -> float:
        """Return the seconds since the previous call, up to MAX_TICK_SECONDS."""
        previous_time, self._last_tick_time = self._last_tick_time, time.monotonic()
        return min(self._last_tick_time - previous_time, MAX_TICK_SECONDS)


class Watchdog:
    """Measures how long the heartbeat of one process has been unchanged."""

    def __init__(self, state: ProcessState) -> None:
        self.seconds_since_heartbeat = 0.0
        self._state = state
        self._last_heartbeat = state.heartbeat.value

    @property
    def is_serving(self) -> bool:
        return self._state.is_available and self.seconds_since_heartbeat < MAX_RESPONSIVE_SECONDS

    def advance(self, elapsed_seconds: float) -> None:
        heartbeat = self._state.heartbeat.value
        if heartbeat == self._last_heartbeat:
            self.seconds_since_heartbeat += elapsed_seconds
        else:
            self._last_heartbeat, self.seconds_since_heartbeat = heartbeat, 0.0


class CrashLimiter:
    """Counts crashes against uptime, which excludes the time that processes load or hang.

    A window of real time would never fill with restarts that each take minutes to fail.
    """

    def __init__(self) -> None:
        self.uptime_seconds = 0.0
        self._crash_uptimes: deque[float] = deque(maxlen=MAX_CRASHES)

    def record_crash(self) -> None:
        """Raise ServerError if this crash reaches the limit."""
        self._crash_uptimes.append(self.uptime_seconds)
        span_seconds = self.uptime_seconds - self._crash_uptimes[0]
        if len(self._crash_uptimes) == MAX_CRASHES and span_seconds < CRASH_WINDOW_SECONDS:
            raise ServerError(
                f"{MAX_CRASHES} processes crashed within {CRASH_WINDOW_SECONDS} s of uptime"
            )
