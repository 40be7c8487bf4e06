"""Detects that a live client has stopped sending audio, as it does with a muted microphone."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator

MAX_JITTER_SECONDS = 2.5  # longer than three consecutive TCP retransmission timeouts
MAX_LEAD_SECONDS = 5  # of audio received ahead of real time, by which the timeout is extended
# After a stall, the event loop runs expired timers before it reads the frames that have arrived.
RECHECK_DELAY_SECONDS = 0.1


class AudioTimeout:
    """Expires once the next audio is overdue by `silence_seconds` plus MAX_JITTER_SECONDS.

    Audio is due when the audio before it would have finished playing, so a client may send it in
    bursts. A frame only updates two times, and sets no timer. Times are by `time.monotonic`.
    """

    def __init__(self) -> None:
        self.silence_seconds = 0.0
        self._last_arrival_time: float | None = None  # None if there is no audio since the expiry
        self._playback_end_time = 0.0
        self._is_suspended = False

    def record_audio(self, arrival_time: float, duration_seconds: float) -> None:
        """Restart the timeout for a frame of audio."""
        self._last_arrival_time = arrival_time
        if self._playback_end_time < arrival_time:
            self._playback_end_time = arrival_time
        self._playback_end_time += duration_seconds

    @contextlib.contextmanager
    def suspend(self) -> Iterator[None]:
        """Prevent expiry while the server does not read from the client, and then restart."""
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False
            if self._last_arrival_time is not None:
                self.record_audio(time.monotonic(), duration_seconds=0)

    def get_remaining_seconds(self) -> float:
        """Return the time until expiry, which is infinite if the timeout is not running."""
        if self._last_arrival_time is None or self._is_suspended:
            return math.inf
        due_time = min(self._playback_end_time, self._last_arrival_time + MAX_LEAD_SECONDS)
        return due_time + self.silence_seconds + MAX_JITTER_SECONDS - time.monotonic()

    async def wait_for_expiry(self) -> None:
        """Wait until the timeout expires. It then stays stopped until the next audio."""
        while True:
            remaining_seconds = self.get_remaining_seconds()
            # Audio that arrives during this sleep cannot be overdue before the sleep ends.
            sleep_seconds = min(remaining_seconds, MAX_JITTER_SECONDS)
            await asyncio.sleep(max(sleep_seconds, RECHECK_DELAY_SECONDS))
            if remaining_seconds <= 0 and self.get_remaining_seconds() <= 0:
                break
        self._last_arrival_time = None
