import asyncio

import pytest

from models.types import DecodeOptions, Transcript
from server.ipc import messages
from server.ipc.engine_client import MAX_UNANSWERED_CHUNKS, MIN_CHUNKS_PER_FILE, EngineClient

MODEL_LIMIT = 48


@pytest.mark.parametrize("is_closed", [False, True], ids=["unread reply", "closed"])
def test_files_share_one_limit_on_unanswered_chunks(is_closed):
    async def run_test():
        client = EngineClient("unused", "test")
        client.prefetch_limits = {"model": MODEL_LIMIT}
        client.ready.set()
        with client.open_channel() as other_channel:
            with client.open_channel() as channel:
                for index in range(MAX_UNANSWERED_CHUNKS):
                    assert other_channel.get_prefetch_limit("model") == MODEL_LIMIT
                    chunk = messages.FileChunk(channel.id, index, "model", DecodeOptions(), b"")
                    channel.send_chunk(chunk)
                assert other_channel.get_prefetch_limit("model") == MIN_CHUNKS_PER_FILE
                if not is_closed:
                    channel.handle_reply(messages.Completed(channel.id, 0, Transcript(), 0, 0))
                    return other_channel.get_prefetch_limit("model")
            return other_channel.get_prefetch_limit("model")

    assert asyncio.run(run_test()) == MODEL_LIMIT
