"""A file request in the engine: chunks wait for the scheduler, and each runs as its own stream.

A word or two is often detected as the wrong language. A chunk whose language is uncertain, and new
to the file, runs once more with the languages of the chunks before it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from cuda_cache.lease import Lease
from models.batching.isolation import fail_request
from models.batching.traffic_class import TrafficClass
from models.stream import Stream, get_file_class
from models.types import SAMPLE_BYTES, DecodeOptions, Token, Transcript
from server.engine.errors import make_channel_error
from server.engine.loading import LoadedModels
from server.engine.metrics import TrafficStats
from server.engine.scheduler import MAX_SHORT_FILE_SAMPLES
from server.engine.script_conversion import add_script_conversion
from server.ipc import messages


@dataclass(kw_only=True)
class _Chunk:
    message: messages.FileChunk
    options: DecodeOptions
    transcript: Transcript | None = None
    is_retry: bool = False


class EngineFileSession:
    """Transcribes the chunks of one file, which all name the same model, and replies in order."""

    def __init__(
        self,
        channel_id: int,
        send: Callable[[messages.Reply], None],
        loaded: LoadedModels,
        traffic: TrafficStats,
    ) -> None:
        self.channel_id = channel_id
        self.send = send
        self.lease = Lease()
        self._sample_count = 0
        self._loaded = loaded
        self._traffic = traffic
        self._waiting_chunks: deque[_Chunk] = deque()
        self._unanswered_chunks: deque[_Chunk] = deque()  # at most the front end's prefetch limit
        self._known_languages: dict[str, None] = {}  # an ordered set, from the answered chunks
        self._streams: set[Stream] = set()
        self.lease.add_cleanup(self._close_streams)

    @property
    def has_waiting_chunks(self) -> bool:
        return bool(self._waiting_chunks)

    @property
    def is_waiting_for_audio(self) -> bool:
        return self._sample_count == 0 and not self.lease.is_released

    @property
    def traffic_class(self) -> TrafficClass:
        return get_file_class(self._waiting_chunks[0].options)

    def add_chunk(self, message: messages.FileChunk) -> None:
        sample_count, options = len(message.pcm) // SAMPLE_BYTES, message.options
        self._sample_count += sample_count
        self._traffic.sample_count += sample_count
        if self._sample_count <= MAX_SHORT_FILE_SAMPLES:
            options = replace(options, is_short_file=True)
        chunk = _Chunk(message=message, options=options)
        self._unanswered_chunks.append(chunk)
        self._enqueue_chunk(chunk)

    def start_next_chunk(self) -> None:
        try:
            self._start_chunk(self._waiting_chunks.popleft())
        except Exception as error:
            fail_request(self.on_error, error)

    def on_error(self, error: Exception) -> None:
        self.send(make_channel_error(self.channel_id, error))
        self.lease.release()

    def answer_chunks(self) -> None:
        """Send the transcripts that are next in order, so that no language depends on timing."""
        chunks = self._unanswered_chunks
        while chunks and (transcript := chunks[0].transcript) is not None:
            if transcript.is_language_certain:
                self._known_languages |= dict.fromkeys(transcript.languages)
            elif not chunks[0].is_retry and transcript.has_unknown_language(self._known_languages):
                self._retry_chunk(chunks[0])
                return
            self._send_transcript(chunks.popleft().message, transcript)

    def _retry_chunk(self, chunk: _Chunk) -> None:
        chunk.options = chunk.options.restrict_languages(self._known_languages)
        chunk.transcript, chunk.is_retry = None, True
        self._enqueue_chunk(chunk)

    def _send_transcript(self, message: messages.FileChunk, transcript: Transcript) -> None:
        completed = messages.Completed(
            self.channel_id,
            turn_index=message.chunk_index,
            transcript=transcript,
            start_position=0,
            sample_count=len(message.pcm) // SAMPLE_BYTES,
        )
        self.send(completed)

    def _enqueue_chunk(self, chunk: _Chunk) -> None:
        self._waiting_chunks.append(chunk)
        if len(self._waiting_chunks) == 1:
            self._loaded.file_queues[chunk.message.model].add(self)

    def _start_chunk(self, chunk: _Chunk) -> None:
        name = chunk.message.model
        model, queue = self._loaded.models[name], self._loaded.file_queues[name]
        listener = add_script_conversion(_ChunkListener(self, chunk), chunk.options)
        stream = model.open_stream(chunk.options, listener, is_live=False)

        def on_stream_closed() -> None:
            queue.running_counts[stream.traffic_class] -= 1
            self._streams.discard(stream)

        queue.running_counts[stream.traffic_class] += 1
        self._streams.add(stream)
        stream.lease.add_cleanup(on_stream_closed)
        stream.feed(chunk.message.pcm, is_last=True)

    def _close_streams(self) -> None:
        self._waiting_chunks.clear()
        self._unanswered_chunks.clear()
        for stream in list(self._streams):
            stream.close()


class _ChunkListener:
    def __init__(self, session: EngineFileSession, chunk: _Chunk) -> None:
        self._session = session
        self._chunk = chunk

    def on_text(
        self, text: str, consumed_samples: int, partial_text: str = "", tokens: Sequence[Token] = ()
    ) -> None:
        """Ignore it: a chunk is reported once, when it is complete."""

    def on_final(self, transcript: Transcript) -> None:
        self._chunk.transcript = transcript
        self._session.answer_chunks()

    def on_error(self, error: Exception) -> None:
        self._session.on_error(error)
