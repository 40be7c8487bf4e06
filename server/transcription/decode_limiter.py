"""Limits the number of threads that decode uploaded files concurrently.

Decoder threads contend for the GIL at every packet: eight threads take twice as long as two.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import TypeVar

MAX_CONCURRENT_DECODES = 2
MAX_PERMIT_SECONDS = 0.25

Chunk = TypeVar("Chunk")

_decode_permits = asyncio.Semaphore(MAX_CONCURRENT_DECODES)


async def decode_next_chunk(chunks: Iterator[Chunk]) -> Chunk | None:
    """Advance `chunks` in a worker thread. Return its next item, or None if it is exhausted.

    After MAX_PERMIT_SECONDS the thread continues without its permit, so that a file that is slow
    to decode does not block other files.
    """
    with contextlib.ExitStack() as cleanup:
        async with _decode_permits:
            task = asyncio.create_task(asyncio.to_thread(next, chunks, None))
            # After a disconnect the thread reads a closed file. Cancelling discards that error.
            cleanup.callback(task.cancel)
            await asyncio.wait([task], timeout=MAX_PERMIT_SECONDS)
        return await task
