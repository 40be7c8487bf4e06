"""The stream of a model that transcribes one window at a time.

Audio is split at pauses into windows, and each window gets a final pass, as in a file. While a live
window grows, partial decodes transcribe it again, each with the previous tokens as its draft.
"""

import numpy as np
from msgspec.structs import replace

from cuda_cache.lease import Lease
from models.audio.split_points import get_window_length
from models.batching.allocation_queue import AllocationQueue
from models.batching.coroutine_batching import Task, allocate_rows
from models.redecoding.interface import Transcriber
from models.redecoding.local_agreement import LocalAgreement
from models.redecoding.turn_context import CONTEXT_SAMPLES, transcribe_with_context
from models.stream import Stream, StreamListener
from models.text.delta_tokens import find_delta_tokens
from models.text.words import offset_and_respace_words
from models.types import (
    MAX_WINDOW_SAMPLES,
    SAMPLE_BYTES,
    SAMPLE_RATE,
    DecodeOptions,
    Transcript,
    Word,
)

PARTIAL_DECODE_INTERVAL_MS = 1000  # the new audio that triggers a partial decode
PARTIAL_DECODE_INTERVAL_SAMPLES = PARTIAL_DECODE_INTERVAL_MS * SAMPLE_RATE // 1000


class RedecodingStream(Stream):
    """Runs at most one pass at a time. A partial decode needs a row from `partial_decode_queue`.

    With `uses_turn_context`, a live stream keeps its last audio for the next turn.
    """

    def __init__(
        self,
        options: DecodeOptions,
        listener: StreamListener,
        is_live: bool,
        *,
        transcriber: Transcriber,
        partial_decode_queue: AllocationQueue,
        uses_turn_context: bool,
    ) -> None:
        super().__init__(options, listener, is_live)
        self._transcriber = transcriber
        self._partial_decode_queue = partial_decode_queue
        self._uses_turn_context = uses_turn_context and is_live
        self._buffer: list[bytes] = []  # the audio after the last final window, joined when read
        self._buffered_samples = 0
        self._buffer_start = 0  # in samples from the start of the stream
        self._decoded_samples = 0  # of the buffer, by the last partial decode
        self._has_input_ended = False
        self._transcript = Transcript()  # of the final windows
        self._draft: list[int] = []
        self._agreement = LocalAgreement()
        self._task: Task | None = None
        self._is_decoding_partial = False
        self.lease.add_cleanup(self._cancel_task)

    @property
    def backlog_samples(self) -> int:
        return self._buffered_samples

    def feed(self, pcm: bytes | bytearray, is_last: bool = False) -> None:
        if pcm:
            self._buffer.append(bytes(pcm))
            self._buffered_samples += len(pcm) // SAMPLE_BYTES
        self._has_input_ended = is_last
        if is_last and self._is_decoding_partial:
            self._cancel_task()
        if self._task is None and (is_last or self._is_pass_due()):
            self._task = Task(
                self._run_passes(),
                on_error=self.fail,
                traffic_class=self.traffic_class,
                high_priority=self.is_live and is_last,
            )
            self._task.resume()

    def _is_pass_due(self) -> bool:
        if self._has_input_ended:
            return self._buffered_samples > 0
        new_samples = self._buffered_samples - self._decoded_samples
        return self.is_live and new_samples >= PARTIAL_DECODE_INTERVAL_SAMPLES

    def _cancel_task(self) -> None:
        if self._task:
            self._task.cancel()
        self._task, self._is_decoding_partial = None, False

    async def _run_passes(self) -> None:
        while self._is_pass_due():
            if self._has_input_ended or self._buffered_samples > MAX_WINDOW_SAMPLES:
                await self._finalize_window()
            else:
                await self._decode_partial()
        self._task = None
        if self._has_input_ended:
            self.complete(self._transcript)

    async def _decode_partial(self) -> None:
        """Decode the audio that is buffered once a row is granted, so no stale pass is queued."""
        self._is_decoding_partial = True
        with Lease() as lease:
            await allocate_rows(self._partial_decode_queue, lease, row_count=1)
            samples = self._read_buffer()[:MAX_WINDOW_SAMPLES]
            self._decoded_samples = len(samples)
            options = replace(self.options, word_timestamps=False)
            hypothesis = await self._transcriber.transcribe_window(
                samples, options, draft=self._draft, is_final=False
            )
        self._is_decoding_partial = False
        if not hypothesis.is_reliable:
            return
        self._draft = hypothesis.tokens
        words = self._offset_words(hypothesis.transcript)
        word_texts = [word.text for word in words]
        if hypothesis.can_confirm:
            text, partial_text = self._agreement.add_hypothesis(word_texts)
            self._emit_text(words, text, self._decoded_samples, partial_text)
        else:
            self._agreement.defer_hypothesis(word_texts)

    async def _finalize_window(self) -> None:
        samples = self._read_buffer()
        window_samples = get_window_length(samples)
        samples = samples[:window_samples]
        hypothesis = await transcribe_with_context(
            self._transcriber,
            samples,
            self.options,
            draft=self._draft,
            context_samples=self.preceding_samples,
        )
        self.preceding_samples = None
        if self._uses_turn_context:
            self.trailing_samples = samples[-CONTEXT_SAMPLES:].copy()
        words = self._offset_words(hypothesis.transcript)
        self._append_words(words, hypothesis.transcript)
        if self.is_live:
            text = self._agreement.finalize_window([word.text for word in words])
            self._emit_text(words, text, window_samples)
        # `_read_buffer` joined the whole window into the first element.
        self._buffer[0] = self._buffer[0][window_samples * SAMPLE_BYTES :]
        self._buffered_samples -= window_samples
        self._buffer_start += window_samples
        self._decoded_samples, self._draft = 0, []

    def _append_words(self, words: list[Word], window_transcript: Transcript) -> None:
        if not words:
            return
        if not self._transcript.words:  # the first window with text determines the metadata
            self._transcript = replace(window_transcript, words=[])
        self._transcript.add_languages(window_transcript.languages)
        self._transcript.words += words
        self._transcript.has_word_timestamps &= window_transcript.has_word_timestamps

    def _read_buffer(self) -> np.ndarray:
        self._buffer = [b"".join(self._buffer)]
        return np.frombuffer(self._buffer[0], np.int16, self._buffered_samples)

    def _offset_words(self, window_transcript: Transcript) -> list[Word]:
        """Return a window's words with the times and spacing that they have in the stream."""
        preceding_text = self._transcript.words[-1].text if self._transcript.words else ""
        offset_seconds = self._buffer_start / SAMPLE_RATE
        return offset_and_respace_words(preceding_text, window_transcript.words, offset_seconds)

    def _emit_text(
        self, words: list[Word], text: str, consumed_samples: int, partial_text: str = ""
    ) -> None:
        """Send `text`, if any. `words` end with `text` and then `partial_text`."""
        if not text:
            return
        tokens = find_delta_tokens(words, text, partial_text) if self.options.delta_tokens else ()
        self.listener.on_text(text, self._buffer_start + consumed_samples, partial_text, tokens)
