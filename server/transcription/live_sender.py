"""Sends a live session's audio and commands to the engine, in order and under flow control.

Flow control is credit based. After every CREDIT_SECONDS of audio the sender issues a
`CreditRequest`, which the engine grants once the stream's backlog is small enough. While too many
requests are pending, input goes to a `Spool`, so the client's socket is still read and its pings
are answered. Only a full spool stops the reading, and then TCP applies backpressure to the client.
"""

import asyncio
import time
from collections import deque

import msgspec

from models.types import SAMPLE_BYTES, SAMPLE_RATE
from server.ipc import messages
from server.ipc.engine_client import EngineClient
from server.transcription.spool import Spool

CREDIT_SECONDS = 5
CREDIT_SAMPLES = CREDIT_SECONDS * SAMPLE_RATE
MAX_PENDING_CREDIT_REQUESTS = 2
COMMAND_COST_SAMPLES = SAMPLE_RATE // 10  # bounds the commands that are queued in the engine
MAX_TRACKED_SEND_TIMES = 512

# The rate limit of commands. Each takes an interval, and a burst may use future intervals.
COMMAND_INTERVAL_SECONDS = 0.002
MAX_BURST_SECONDS = 5
MIN_DELAY_SECONDS = 0.05  # so that delayed commands wake the sender in batches
# The engine compiles each new keyword list in its only thread, which takes up to 64 ms.
KEYWORD_CHARACTER_INTERVAL_SECONDS = 0.001
MAX_KEYWORD_LIST_INTERVAL_SECONDS = 2

LiveInput = messages.Audio | messages.Control

_encode_input = msgspec.msgpack.Encoder().encode
_decode_input = msgspec.msgpack.Decoder(LiveInput).decode


class LiveSender:
    """The input queue of one channel. `run` must be running for spooled input to be sent."""

    def __init__(self, engine_client: EngineClient, channel_id: int, spool: Spool) -> None:
        self.is_full = False  # if so, the caller must await `wait_for_capacity` before more input
        self.is_paused = False
        self._engine_client = engine_client
        self._channel_id = channel_id
        self._spool = spool
        self._must_spool = False  # cached, because it is read for every frame
        self._can_send_spool = asyncio.Event()
        self._capacity_freed = asyncio.Event()
        self._sent_samples = 0
        # For each recent frame: the position of its end in samples, and when it was sent.
        self._send_times: deque[tuple[int, float]] = deque(maxlen=MAX_TRACKED_SEND_TIMES)
        self._consumed_credit_samples = 0
        self._pending_credit_requests = 0
        self._next_command_time = 0.0  # when the intervals of all sent commands have elapsed

    @property
    def has_backlog(self) -> bool:
        """Whether any input is spooled, or the engine has yet to grant credit for it."""
        return bool(self._spool.record_count or self._pending_credit_requests)

    def send_audio(self, pcm: bytes, now: float) -> None:
        """Send or spool `pcm`, at SAMPLE_RATE. `now` is by `time.monotonic`."""
        audio = messages.Audio(self._channel_id, pcm)
        if self._must_spool:
            self._spool_input(audio)
        else:
            self._forward_audio(audio, now)

    def send_command(self, command: messages.Control) -> None:
        """Send or spool `command`."""
        if self._must_spool:
            self._spool_input(command)
        else:
            self._forward_command(command)

    def add_credit(self) -> None:
        """Apply one `CreditGrant`."""
        self._pending_credit_requests -= 1
        self._update_state()

    def set_paused(self, is_paused: bool) -> None:
        """Spool all input while `is_paused`, so that the engine produces no further replies."""
        self.is_paused = is_paused
        self._update_state()

    async def wait_for_capacity(self) -> None:
        """Wait until `is_full` is false."""
        while self.is_full:
            self._capacity_freed.clear()
            await self._capacity_freed.wait()

    def record_latency(self, position: int, now: float) -> None:
        """Report the time since the frame that holds the sample `position` was sent."""
        send_times = self._send_times
        while len(send_times) > 1 and send_times[0][0] < position:
            send_times.popleft()
        self._engine_client.unreported_latencies.append(now - send_times[0][1])

    async def run(self) -> None:
        """Send spooled input whenever flow control allows, until cancelled."""
        while await self._can_send_spool.wait():
            if (delay_seconds := self._get_rate_limit_delay()) > 0:
                await asyncio.sleep(max(delay_seconds, MIN_DELAY_SECONDS))
            elif self._can_send_spool.is_set():  # it may have been cleared since the wakeup
                self._forward_spooled_input()

    def _spool_input(self, message: LiveInput) -> None:
        self._spool.append_record(_encode_input(message))
        self._update_state()

    def _forward_spooled_input(self) -> None:
        message = _decode_input(self._spool.pop_record())
        if isinstance(message, messages.Audio):
            self._forward_audio(message, time.monotonic())
        else:
            self._forward_command(message)
        self._update_state()

    def _forward_audio(self, audio: messages.Audio, now: float) -> None:
        self._engine_client.send(audio)
        sample_count = len(audio.pcm) // SAMPLE_BYTES
        self._sent_samples += sample_count
        self._send_times.append((self._sent_samples, now))
        self._consume_credit(sample_count)

    def _forward_command(self, command: messages.Control) -> None:
        self._engine_client.send(command)
        start_time = max(self._next_command_time, time.monotonic())
        self._next_command_time = start_time + _get_interval_seconds(command)
        self._consume_credit(COMMAND_COST_SAMPLES)
        self._update_state()

    def _consume_credit(self, sample_count: int) -> None:
        self._consumed_credit_samples += sample_count
        if self._consumed_credit_samples >= CREDIT_SAMPLES:
            self._consumed_credit_samples = 0
            self._pending_credit_requests += 1
            self._engine_client.send(messages.CreditRequest(self._channel_id))
            self._update_state()

    def _get_rate_limit_delay(self) -> float:
        return self._next_command_time - MAX_BURST_SECONDS - time.monotonic()

    def _update_state(self) -> None:
        is_blocked = self.is_paused or self._pending_credit_requests > MAX_PENDING_CREDIT_REQUESTS
        has_records = self._spool.record_count > 0
        self._must_spool = is_blocked or has_records or self._get_rate_limit_delay() > 0
        if has_records and not is_blocked:
            self._can_send_spool.set()
        else:
            self._can_send_spool.clear()
        self.is_full = self._spool.is_full
        if not self.is_full:
            self._capacity_freed.set()


def _get_interval_seconds(command: messages.Control) -> float:
    """Return the share of the rate limit that `command` takes."""
    if not isinstance(command, messages.Configure):
        return COMMAND_INTERVAL_SECONDS
    keyword_seconds = sum(map(len, command.options.keywords)) * KEYWORD_CHARACTER_INTERVAL_SECONDS
    return COMMAND_INTERVAL_SECONDS + min(keyword_seconds, MAX_KEYWORD_LIST_INTERVAL_SECONDS)
