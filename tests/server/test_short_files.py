"""A short file does not wait behind long ones."""

import asyncio

import httpx

from models.types import SAMPLE_RATE
from tests.support.clients import encode_wav
from tests.support.data import concatenate_clips, load_test_clips
from tests.support.server import wait_until

LONG_FILE_COUNT = 30
AUDIO_METRIC = "keel_audio_seconds_total"


def test_short_file_finishes_before_long_files_that_were_posted_earlier(server):
    samples, _ = concatenate_clips(load_test_clips())
    expected_seconds = server.get_metric(AUDIO_METRIC) + LONG_FILE_COUNT * 29 - 1

    async def post_file(client, seconds):
        files = {"file": encode_wav(samples[: seconds * SAMPLE_RATE])}
        return await client.post("/v1/audio/transcriptions", files=files)

    async def count_overtaken_files():
        async with httpx.AsyncClient(base_url=server.url, timeout=120, trust_env=False) as client:
            tasks = [asyncio.create_task(post_file(client, 29)) for _ in range(LONG_FILE_COUNT)]
            await asyncio.to_thread(
                wait_until, lambda: server.get_metric(AUDIO_METRIC) > expected_seconds, timeout=90
            )
            assert (await post_file(client, 3)).json()["text"]
            return sum(task.cancel() for task in tasks)

    assert asyncio.run(count_overtaken_files()) > LONG_FILE_COUNT / 2
