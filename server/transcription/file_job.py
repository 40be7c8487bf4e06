"""Transcribes a file: decodes it in chunks, runs them concurrently, and yields them in order."""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import BinaryIO

from msgspec.structs import replace

from models.text.words import offset_and_respace_words
from models.types import (
    SAMPLE_RATE,
    DecodeOptions,
    ModelInfo,
    Transcript,
)
from server.audio.chunks import AudioChunk
from server.audio.container import AudioDecodeError
from server.audio.files import ChannelMode, decode_track_groups
from server.ipc import messages
from server.ipc.engine_client import Channel
from server.transcription.channel_merger import ChannelMerger
from server.transcription.decode_limiter import decode_next_chunk
from server.transcription.errors import InvalidAudioError

END_OF_TRACK_GROUP = None


class FileJob:
    """An async iterable of the transcripts of the chunks of `file`.

    If `channel_mode` keeps the audio channels apart, each transcript is instead one utterance, or
    is empty to show progress. Word times count from the start of the file, and the texts can be
    concatenated. `channel` comes from `EnginePool.admit_file`. Iteration raises `EngineError`, or
    `InvalidAudioError` if `file` cannot be decoded or is longer than `max_seconds`.
    """

    def __init__(
        self,
        *,
        channel: Channel,
        model: ModelInfo,
        options: DecodeOptions,
        file: BinaryIO,
        max_seconds: float,
        channel_mode: ChannelMode = "auto",
    ) -> None:
        self.model = model
        self.options = options
        self._channel = channel
        self._chunks = _generate_chunks(file, max_seconds, channel_mode)
        self._merger = ChannelMerger(drop_duplicates=channel_mode == "auto")
        self._in_flight_chunks: deque[AudioChunk] = deque()  # without their samples
        self._reorder_buffer: dict[int, Transcript] = {}  # by chunk index
        self._submitted_count = 0
        self._complete_position = 0
        self._last_word = ""

    @property
    def duration(self) -> float:
        """The seconds of the file that have been transcribed, in every audio channel."""
        return self._complete_position / SAMPLE_RATE

    async def start(self) -> None:
        """Submit the first chunk before iteration.

        A caller that streams its response calls this first, so that it can still answer
        `InvalidAudioError` with an error status.
        """
        await self._submit_next_chunk()

    async def __aiter__(self) -> AsyncIterator[Transcript]:
        while True:
            async for transcript in self._transcribe_track_group():
                yield transcript
            # If this track group had no speech, the next one replaces it.
            if self._last_word or not await self._submit_next_chunk():
                return

    async def _transcribe_track_group(self) -> AsyncIterator[Transcript]:
        has_more_chunks = True
        while True:
            while has_more_chunks and len(self._in_flight_chunks) < self._get_prefetch_limit():
                has_more_chunks = await self._submit_next_chunk()
            if not self._in_flight_chunks:
                break
            chunk, transcript = await self._receive_next_transcript()
            self._complete_position = chunk.complete_position
            for released in self._release_transcripts(chunk, transcript):
                yield released
        for utterance in self._merger.release():
            yield self._append_to_text(utterance)

    def _get_prefetch_limit(self) -> int:
        return self._channel.get_prefetch_limit(self.model.name)

    async def _submit_next_chunk(self) -> bool:
        """Decode one chunk and send it to the engine. Return False at the end of a track group."""
        try:
            chunk = await decode_next_chunk(self._chunks)
        except AudioDecodeError as error:
            raise InvalidAudioError(str(error)) from None
        if chunk is END_OF_TRACK_GROUP:
            return False
        options = self.options
        if chunk.channel is not None:  # utterances are merged by their times
            options = replace(options, word_timestamps=True)
        self._channel.send_chunk(
            messages.FileChunk(
                channel_id=self._channel.id,
                chunk_index=self._submitted_count,
                model=self.model.name,
                options=options,
                pcm=chunk.pcm,
            )
        )
        self._in_flight_chunks.append(chunk._replace(pcm=b""))
        self._submitted_count += 1
        return True

    async def _receive_next_transcript(self) -> tuple[AudioChunk, Transcript]:
        chunk_index = self._submitted_count - len(self._in_flight_chunks)
        while chunk_index not in self._reorder_buffer:
            reply = await self._channel.receive()
            assert isinstance(reply, messages.Completed)
            self._reorder_buffer[reply.turn_index] = reply.transcript
        return self._in_flight_chunks.popleft(), self._reorder_buffer.pop(chunk_index)

    def _release_transcripts(self, chunk: AudioChunk, transcript: Transcript) -> list[Transcript]:
        """Return what can be yielded now that `chunk` has its `transcript`: at least one item."""
        start_seconds = chunk.start_position / SAMPLE_RATE
        if chunk.channel is None:
            return [self._append_to_text(transcript, start_seconds)]
        words = offset_and_respace_words("", transcript.words, start_seconds)
        self._merger.add(replace(transcript, words=words, channel=chunk.channel))
        utterances = self._merger.release(self.duration)
        return [self._append_to_text(utterance) for utterance in utterances] or [Transcript()]

    def _append_to_text(self, transcript: Transcript, offset_seconds: float = 0.0) -> Transcript:
        """Return `transcript` shifted by `offset_seconds`, and spaced to follow the text so far."""
        words = offset_and_respace_words(self._last_word, transcript.words, offset_seconds)
        if words:
            self._last_word = words[-1].text
        return replace(transcript, words=words)


def _generate_chunks(
    file: BinaryIO, max_seconds: float, channel_mode: ChannelMode
) -> Iterator[AudioChunk | None]:
    for chunks in decode_track_groups(file, max_seconds, channel_mode):
        yield from chunks
        yield END_OF_TRACK_GROUP
