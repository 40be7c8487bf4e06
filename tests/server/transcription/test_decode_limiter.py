import asyncio
import threading

from server.transcription.decode_limiter import MAX_CONCURRENT_DECODES, decode_next_chunk


def test_decode_next_chunk_proceeds_while_other_decodes_are_blocked():
    unblock = threading.Event()

    async def decode_after_blocked_decodes():
        blocked_tasks = [
            asyncio.create_task(decode_next_chunk(iter(unblock.wait, None)))
            for _ in range(MAX_CONCURRENT_DECODES)
        ]
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(decode_next_chunk(iter([b"pcm"])), 30)
        finally:
            unblock.set()
            await asyncio.gather(*blocked_tasks)

    assert asyncio.run(decode_after_blocked_decodes()) == b"pcm"
