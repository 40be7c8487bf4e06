import asyncio
import io

import pytest

from models.types import (
    SAMPLE_BYTES,
    SAMPLE_RATE,
    DecodeOptions,
    Transcript,
    Word,
)
from server.audio.chunks import AudioChunk
from server.ipc import messages
from server.transcription import file_job
from tests.server.transcription.fake_engine_client import FakeEngineClient, make_model_info

CHUNK_PCM = bytes(SAMPLE_RATE * SAMPLE_BYTES)  # one second


class BatchingEngineClient(FakeEngineClient):
    """Answers only when the job waits for a reply, and then answers the newest chunk first."""

    def __init__(self, transcripts, prefetch_limit):
        super().__init__(prefetch_limit)
        self.batch_sizes = []
        self._transcripts = transcripts
        self._unanswered_chunks = []
        self.channel.receive = self._answer_newest_chunk

    def send(self, request):
        super().send(request)
        self._unanswered_chunks.append(request)

    async def _answer_newest_chunk(self):
        self.batch_sizes.append(len(self._unanswered_chunks))
        index = self._unanswered_chunks.pop().chunk_index
        return messages.Completed(
            self.channel.id, index, self._transcripts[index], 0, sample_count=SAMPLE_RATE
        )


def make_transcript(text, language="en"):
    words = [Word(f" {word}", 0.25, 0.5, []) for word in text.split()]
    return Transcript(words=words, language=language)


def make_chunk(index):
    return AudioChunk(CHUNK_PCM, None, index * SAMPLE_RATE, (index + 1) * SAMPLE_RATE)


@pytest.fixture
def run_job(monkeypatch):
    def run_job(client, chunk_counts, **model_overrides):
        """Transcribe a file whose track groups have `chunk_counts` chunks."""
        track_groups = [map(make_chunk, range(chunk_count)) for chunk_count in chunk_counts]
        monkeypatch.setattr(file_job, "decode_track_groups", lambda *_: iter(track_groups))
        job = file_job.FileJob(
            channel=client.channel,
            model=make_model_info(**model_overrides),
            options=DecodeOptions(),
            file=io.BytesIO(),
            max_seconds=600,
        )

        async def collect_words():
            return [word async for transcript in job for word in transcript.words]

        return [(word.text, word.start) for word in asyncio.run(collect_words())]

    return run_job


def test_job_reorders_chunks_and_respects_prefetch_limit(run_job):
    client = BatchingEngineClient([make_transcript(text) for text in "abcde"], prefetch_limit=3)
    words = run_job(client, chunk_counts=[5])
    assert words == [("a", 0.25), (" b", 1.25), (" c", 2.25), (" d", 3.25), (" e", 4.25)]
    assert max(client.batch_sizes) == 3


def test_job_uses_only_first_track_group_with_speech(run_job):
    transcripts = [make_transcript(text) for text in ("", "", "dub", "commentary")]
    client = BatchingEngineClient(transcripts, prefetch_limit=2)
    assert run_job(client, chunk_counts=[2, 1, 1]) == [("dub", 0.25)]
