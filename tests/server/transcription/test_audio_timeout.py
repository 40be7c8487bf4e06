import asyncio
import math
from types import SimpleNamespace

import pytest

from server.transcription import audio_timeout
from server.transcription.audio_timeout import (
    MAX_JITTER_SECONDS,
    MAX_LEAD_SECONDS,
    RECHECK_DELAY_SECONDS,
    AudioTimeout,
)

SILENCE_SECONDS = 0.5
TIMEOUT_SECONDS = SILENCE_SECONDS + MAX_JITTER_SECONDS


class VirtualClock:
    """`sleep` advances the time at once. `on_sleep` stands for the event loop's other work."""

    def __init__(self):
        self.now = 0.0
        self.on_sleep = lambda: None

    async def sleep(self, seconds):
        self.on_sleep()
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = VirtualClock()
    monkeypatch.setattr(audio_timeout, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(audio_timeout, "asyncio", clock)
    return clock


@pytest.fixture
def timeout():
    timeout = AudioTimeout()
    timeout.silence_seconds = SILENCE_SECONDS
    return timeout


@pytest.mark.parametrize(
    ("frame_count", "expected_lead_seconds"), [(1, 0.1), (40, 4), (600, MAX_LEAD_SECONDS)]
)
def test_timeout_expires_once_after_burst_would_have_played(
    clock, timeout, frame_count, expected_lead_seconds
):
    for _ in range(frame_count):
        timeout.record_audio(clock.now, 0.1)
    asyncio.run(timeout.wait_for_expiry())
    delay_seconds = clock.now - expected_lead_seconds - TIMEOUT_SECONDS
    assert 0 < delay_seconds < 3 * RECHECK_DELAY_SECONDS
    assert timeout.get_remaining_seconds() == math.inf


def test_timeout_restarts_after_backpressure(clock, timeout):
    timeout.record_audio(clock.now, 0.1)
    with timeout.suspend():
        clock.now += 60
        assert timeout.get_remaining_seconds() == math.inf
    assert timeout.get_remaining_seconds() == TIMEOUT_SECONDS


def test_audio_that_arrived_during_event_loop_stall_prevents_expiry(clock, timeout):
    def read_pending_frame():
        timeout.record_audio(clock.now, 0.1)
        clock.on_sleep = lambda: None

    timeout.record_audio(clock.now, 0.1)
    clock.now, clock.on_sleep = 60, read_pending_frame
    asyncio.run(timeout.wait_for_expiry())
    assert clock.now > 60 + TIMEOUT_SECONDS
