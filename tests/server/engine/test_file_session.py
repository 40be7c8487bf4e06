"""Completes the chunks of a file by hand, in any order."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from models.types import DecodeOptions, Transcript, Word
from server.engine.file_session import EngineFileSession
from server.engine.scheduler import FileQueue
from server.ipc import messages


class SessionHarness:
    """A session whose model is this object. `streams` has one entry for each pass over a chunk."""

    def __init__(self, chunk_count):
        self.streams, self.replies = [], []
        queue = FileQueue(max_running_chunks=chunk_count)
        loaded = SimpleNamespace(models={"model": self}, file_queues={"model": queue})
        traffic = SimpleNamespace(sample_count=0)
        self._session = EngineFileSession(1, self.replies.append, loaded, traffic)
        for index in range(chunk_count):
            self._session.add_chunk(
                messages.FileChunk(
                    channel_id=1,
                    chunk_index=index,
                    model="model",
                    options=DecodeOptions(),
                    pcm=b"00",
                )
            )
        self._start_chunks()

    def open_stream(self, options, listener, is_live):
        stream = Mock(options=options, listener=listener)
        self.streams.append(stream)
        return stream

    def complete_stream(self, index, language, is_certain):
        words = [Word("word", 0, 0, [])]
        transcript = Transcript(words=words, language=language, is_language_certain=is_certain)
        self.streams[index].listener.on_final(transcript)
        self._start_chunks()

    def get_results(self):
        return [(reply.turn_index, reply.transcript.language) for reply in self.replies]

    def _start_chunks(self):
        while self._session.has_waiting_chunks:
            self._session.start_next_chunk()


def test_uncertain_chunk_that_completes_first_is_retried_once_with_earlier_languages():
    harness = SessionHarness(chunk_count=4)
    harness.complete_stream(3, "de", is_certain=True)
    harness.complete_stream(2, "zh", is_certain=False)
    harness.complete_stream(1, "fr", is_certain=True)
    harness.complete_stream(0, "en", is_certain=True)
    assert harness.streams[4].options.candidate_languages == ("en", "fr")
    harness.complete_stream(4, "ko", is_certain=False)
    assert harness.get_results() == [(0, "en"), (1, "fr"), (2, "ko"), (3, "de")]


@pytest.mark.parametrize(
    ("is_first_certain", "language", "is_certain"),
    [(True, "zh", True), (True, "en", False), (True, None, False), (False, "zh", False)],
)
def test_chunk_without_conflicting_language_is_not_retried(is_first_certain, language, is_certain):
    harness = SessionHarness(chunk_count=2)
    harness.complete_stream(0, "en", is_first_certain)
    harness.complete_stream(1, language, is_certain)
    assert harness.get_results() == [(0, "en"), (1, language)]
