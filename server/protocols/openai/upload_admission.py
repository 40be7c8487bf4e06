"""Gives each upload a file slot, and takes it back from a client that sends too slowly."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import NamedTuple

from starlette.requests import Request

from server.ipc.engine_client import Channel
from server.ipc.engine_pool import EnginePool
from server.ipc.errors import CapacityExceededError
from server.protocols.openai.errors import ApiError

MIN_BYTES_PER_SECOND = 500  # below the lowest bit rate of Opus, so a live recording can be piped
# The lag that a full server tolerates. It grows with the bytes received, because a link that has
# carried data may only be retransmitting.
MIN_GRACE_SECONDS = 2
MAX_GRACE_SECONDS = 10


class BodyReader:
    """Reads a request body, and tracks its lag: the seconds that it is behind the minimum rate.

    Only time spent waiting for the client counts, and the lag is never negative, so a stall reaches
    `timeout_seconds` however fast the upload was before.
    """

    def __init__(self, request: Request, timeout_seconds: float) -> None:
        self._chunks = request.stream()
        self._timeout_seconds = timeout_seconds
        self._lag_seconds = 0.0  # at `_wait_start`
        self._grace_seconds: float = MIN_GRACE_SECONDS
        self._wait_start = 0.0
        self._timeout: asyncio.Timeout | None = None  # set while waiting for the client
        self._is_preempted = False
        self.slot_released = asyncio.Event()

    def get_overdue_seconds(self) -> float:
        """Return the lag beyond the grace period. It is positive if `preempt` may be called."""
        if self._timeout is None or self._timeout.expired() or self._is_preempted:
            return 0
        return self._lag_seconds + time.monotonic() - self._wait_start - self._grace_seconds

    def preempt(self) -> None:
        """Make `read_chunks` raise `CapacityExceededError`."""
        assert self._timeout
        self._is_preempted = True
        self._timeout.reschedule(0)

    async def read_chunks(self) -> AsyncGenerator[bytes, None]:
        """Yield the body. Raises `ApiError` when the lag reaches `timeout_seconds`."""
        async with contextlib.aclosing(self._chunks):
            while chunk := await self._read_chunk():
                earned_seconds = len(chunk) / MIN_BYTES_PER_SECOND
                waited_seconds = time.monotonic() - self._wait_start
                self._lag_seconds = max(0, self._lag_seconds + waited_seconds - earned_seconds)
                self._grace_seconds = min(self._grace_seconds + earned_seconds, MAX_GRACE_SECONDS)
                yield chunk

    async def _read_chunk(self) -> bytes:
        chunk = None
        self._wait_start = time.monotonic()
        self._timeout = asyncio.timeout(self._timeout_seconds - self._lag_seconds)
        try:
            with contextlib.suppress(TimeoutError):
                async with self._timeout:
                    chunk = await anext(self._chunks, b"")
        finally:
            self._timeout = None
        rate = f"{MIN_BYTES_PER_SECOND} bytes per second"
        if self._is_preempted:
            raise CapacityExceededError(f"The server is full, and the upload fell below {rate}.")
        if chunk is None:
            message = f"The upload stalled: it fell {self._timeout_seconds:g} s behind {rate}."
            raise ApiError(400, message)
        return chunk


class AdmittedUpload(NamedTuple):
    channel: Channel
    body: AsyncGenerator[bytes, None]


class UploadAdmission:
    """The uploads of one front end. `timeout_seconds` is the lag at which an upload fails."""

    def __init__(self, engine_pool: EnginePool, timeout_seconds: float) -> None:
        self._engine_pool = engine_pool
        self._timeout_seconds = timeout_seconds
        self._readers: set[BodyReader] = set()

    @contextlib.asynccontextmanager
    async def admit_upload(self, request: Request) -> AsyncIterator[AdmittedUpload]:
        """Hold a file slot for the duration of the context, or raise `EngineError`."""
        reader = BodyReader(request, self._timeout_seconds)
        async with contextlib.AsyncExitStack() as cleanup:
            self._readers.add(reader)
            cleanup.callback(self._readers.remove, reader)
            cleanup.callback(reader.slot_released.set)
            channel = await self._acquire_slot(cleanup)
            body = await cleanup.enter_async_context(contextlib.aclosing(reader.read_chunks()))
            yield AdmittedUpload(channel, body)

    async def _acquire_slot(self, cleanup: contextlib.AsyncExitStack) -> Channel:
        """Take a free slot, or else that of the most overdue upload. `cleanup` releases it."""
        while True:
            try:
                return await cleanup.enter_async_context(self._engine_pool.admit_file())
            except CapacityExceededError:
                slowest = max(self._readers, key=BodyReader.get_overdue_seconds)
                if slowest.get_overdue_seconds() <= 0:
                    raise
            slowest.preempt()
            await slowest.slot_released.wait()
