"""The minimum upload rate, on a simulated clock. See also `tests/faults/test_http_limits.py`."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from server.protocols.openai import upload_admission
from server.protocols.openai.errors import ApiError
from server.protocols.openai.upload_admission import BodyReader

TIMEOUT_SECONDS = 60


@pytest.fixture
def read_body(monkeypatch):
    """Return a function that reads (delay in seconds, byte count) pairs as a body.

    It returns whether a full server could have preempted the upload, for each chunk.
    """
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(upload_admission, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    async def read(schedule):
        overdue_flags = []

        async def generate_chunks():
            for delay_seconds, byte_count in schedule:
                await asyncio.sleep(0)  # lets an expired timeout cancel the read
                clock.seconds += delay_seconds
                overdue_flags.append(reader.get_overdue_seconds() > 0)
                yield bytes(byte_count)

        reader = BodyReader(SimpleNamespace(stream=generate_chunks), TIMEOUT_SECONDS)
        async for _ in reader.read_chunks():
            assert reader.get_overdue_seconds() <= 0  # the server's own delays do not count
            clock.seconds += 100
        return overdue_flags

    return lambda schedule: asyncio.run(read(schedule))


@pytest.mark.parametrize(
    "schedule", [[(1, 600)] * 3600, [(0, 8000), (9, 8000)] * 100], ids=["steady", "bursts"]
)
def test_upload_above_minimum_rate_is_never_overdue(read_body, schedule):
    assert read_body(schedule) == [False] * len(schedule)


def test_upload_recovers_from_stall_shorter_than_timeout(read_body):
    assert read_body([(0, 50_000), (50, 50_000), (1, 50_000)] * 3) == [False, True, False] * 3


@pytest.mark.parametrize("initial_bytes", [1, 10**7])
def test_trickle_times_out_whatever_was_sent_before(read_body, initial_bytes):
    trickle = iter([(2, 1)] * 40)
    with pytest.raises(ApiError, match="60 s behind 500 bytes per second"):
        read_body(itertools.chain([(0, initial_bytes)], trickle))
    assert len(list(trickle)) == 8  # the timeout came while it waited for byte 32
