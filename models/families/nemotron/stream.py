"""The host state of one Nemotron utterance: its buffered audio, decoding progress and words."""

import re
from itertools import takewhile
from typing import Protocol

from models.batching.allocation_queue import AllocationQueue, AllocationRequest
from models.batching.batch_queue import BatchQueue
from models.conformer.encoder import ENCODER_FRAME_SAMPLES, LEFT_CONTEXT_SAMPLES, get_window_samples
from models.conformer.heads.head import StreamResult
from models.families.nemotron.detokenizer import Detokenizer
from models.families.nemotron.padding import get_padded_sample_count
from models.families.nemotron.pipeline_config import PipelineConfig
from models.families.nemotron.slot_gains import NO_GAIN_FRAME, SlotGains
from models.loading.tokenizer import Tokenizer
from models.stream import Stream, StreamListener
from models.text.delta_tokens import find_delta_tokens
from models.text.languages import get_iso_code
from models.text.words import is_unspaced, offset_and_respace_words
from models.types import SAMPLE_BYTES, SAMPLE_RATE, DecodeOptions, Transcript

ENCODER_FRAME_BYTES = ENCODER_FRAME_SAMPLES * SAMPLE_BYTES
# After this many frames without a token, a word counts as complete. Nemotron 3.5 leaves up to 6
# between the tokens of one word.
WORD_TIMEOUT_FRAMES = 8
# Punctuation that completes a word. After a digit or an initial, as in "3.5" or "U.S.", it may not.
_WORD_END = re.compile(r"([^\W\d]{2}[.,]|[?!])$")


class StreamPipeline(Protocol):
    """The part of a `Pipeline` that its streams use."""

    config: PipelineConfig
    tokenizer: Tokenizer
    language: str | None
    window_bytes: int  # the audio that one chunk reads
    stride_bytes: int  # the audio that one chunk consumes
    slot_gains: SlotGains
    slot_queue: AllocationQueue
    batch_queue: BatchQueue["NemotronStream"]
    pending_keyword_streams: set["NemotronStream"]


class NemotronStream(Stream):
    """A stream that is also its own `BatchItem`. It has at most one step queued or in flight."""

    def __init__(
        self,
        pipeline: StreamPipeline,
        prompt_id: int,
        options: DecodeOptions,
        listener: StreamListener,
        is_live: bool,
    ) -> None:
        super().__init__(options, listener, is_live)
        # The inputs of the next step, which the pipeline reads. See `DecodeColumn`.
        self.prompt_id = prompt_id
        self.slot = 0  # the scratch slot, until one is allocated
        self.audio = bytearray(LEFT_CONTEXT_SAMPLES * SAMPLE_BYTES)  # starts at the next window
        self.position = 0  # the number of frames encoded by finished steps
        self.row_count = 1
        self.chunk_count = 0  # to encode; 0 if the step only decodes the slot's remaining frames
        self.cursor = self.end = 0
        self.has_keywords = False

        self._pipeline = pipeline
        self._total_samples: int | None = None  # set when the utterance ends
        self._has_pending_step = False
        self._gain_start_frame, self._initial_peak = NO_GAIN_FRAME, 0
        self._detokenizer = Detokenizer(pipeline.tokenizer)
        self._language = pipeline.language
        if not self._language and options.language:
            self._language = get_iso_code(options.language)
        self._unsent_text = ""
        self._has_sent_text = False
        self._last_token_frame = 0
        self._word_deadline_frame = 0  # until then, only a new token can complete a word
        if options.keywords:
            pipeline.pending_keyword_streams.add(self)
        request = AllocationRequest(
            lease=self.lease,
            traffic_class=self.traffic_class,
            on_allocated=self._assign_slot,
            on_error=self.fail,
        )
        pipeline.slot_queue.add(request)

    @property
    def backlog_samples(self) -> int:
        return len(self.audio) // SAMPLE_BYTES

    def feed(self, pcm: bytes | bytearray, is_last: bool = False) -> None:
        self.audio += pcm
        if is_last:
            self._append_tail_padding()
        if not self._has_pending_step and len(self.audio) >= self._pipeline.window_bytes:
            self._enqueue_step()

    def set_keywords(self, keywords: tuple[str, ...]) -> None:
        super().set_keywords(keywords)
        self._pipeline.pending_keyword_streams.add(self)

    def enable_gain(self, start_sample: int, peak: int) -> None:
        """Amplify the audio from `start_sample`, which is not fed yet. `peak` is in int16."""
        # A chunk that ends by this frame reads only earlier audio, so it may have been encoded.
        self._gain_start_frame = start_sample // ENCODER_FRAME_SAMPLES + 1
        self._initial_peak = peak
        if self.slot:
            self._pipeline.slot_gains.reset_slot(self.slot, self._gain_start_frame, peak)

    def close(self) -> None:
        self._pipeline.pending_keyword_streams.discard(self)
        super().close()

    def on_result(self, result: StreamResult) -> None:
        """Apply the output of a step, and then enqueue the next step or finish the stream."""
        if self.lease.is_released:
            return
        cursor, tokens = result
        for token, frame, logprob in tokens:
            self._add_token(token, frame, logprob)
        if self.chunk_count:
            self.position += self.end
            del self.audio[: self.end * ENCODER_FRAME_BYTES]
        if cursor < self.end:  # the decode budget ran out
            self.cursor, self.chunk_count, self.row_count = cursor, 0, 1
            self._pipeline.batch_queue.add(self, high_priority=True)
            return
        self._has_pending_step = False
        if len(self.audio) >= self._pipeline.window_bytes:
            self._enqueue_step()
        elif self._total_samples is not None:
            self._finish_transcript(self._total_samples)
            return
        if self._unsent_text and self.position > self._word_deadline_frame:
            self._send_text(is_final=False)

    def _assign_slot(self, slot: int) -> None:
        self.slot = slot
        self._pipeline.slot_gains.reset_slot(slot, self._gain_start_frame, self._initial_peak)
        self.feed(b"")

    def _append_tail_padding(self) -> None:
        buffered_samples = self.backlog_samples - LEFT_CONTEXT_SAMPLES
        total_samples = self.position * ENCODER_FRAME_SAMPLES + buffered_samples
        padded_samples = get_padded_sample_count(total_samples, self._pipeline.config.chunk_frames)
        self.audio += bytes((padded_samples - total_samples) * SAMPLE_BYTES)
        self._total_samples = total_samples

    def _enqueue_step(self) -> None:
        """Enqueue one chunk, or all remaining chunks if the utterance has ended and they fit."""
        if not self.slot:
            return
        pipeline, chunk_count = self._pipeline, 1
        if self._total_samples is not None:
            remaining_count = (len(self.audio) - pipeline.window_bytes) // pipeline.stride_bytes + 1
            if remaining_count <= pipeline.config.max_chunks_per_step:
                chunk_count = remaining_count
        self._has_pending_step = True
        self.chunk_count = self.row_count = chunk_count
        self.cursor, self.end = 0, chunk_count * pipeline.config.chunk_frames
        pipeline.batch_queue.add(self)

    def _add_token(self, token: int, frame: int, logprob: float) -> None:
        """Add a token of the current step. `frame` is an index into the slot's frames."""
        # In a decode-only step, `position` is already past the slot's frames.
        frame += self.position if self.chunk_count else self.position - self.end
        self._last_token_frame, self._word_deadline_frame = frame, 0
        start = frame * ENCODER_FRAME_SAMPLES / SAMPLE_RATE
        end = (frame + 1) * ENCODER_FRAME_SAMPLES / SAMPLE_RATE
        text = self._detokenizer.add(token, logprob, start, end)
        if self.is_live:
            self._unsent_text += text

    def _send_text(self, is_final: bool) -> None:
        """Send only complete words, because some clients display each delta separately."""
        text = self._unsent_text
        self._word_deadline_frame = self._last_token_frame + WORD_TIMEOUT_FRAMES
        is_last_word_complete = (
            is_final
            or self.position > self._word_deadline_frame
            or self._detokenizer.has_separator
            or _WORD_END.search(text[-3:])
            or is_unspaced(text[-1])
        )
        if not is_last_word_complete:
            text = text.rpartition(" ")[0]
        if not (text := text.rstrip()):
            return
        self._unsent_text = self._unsent_text[len(text) :]
        if not self._has_sent_text:
            text, self._has_sent_text = text.lstrip(), True
        consumed_samples = get_window_samples(self.position) - LEFT_CONTEXT_SAMPLES
        if self._total_samples is not None:
            consumed_samples = min(consumed_samples, self._total_samples)
        words, partial_text = self._detokenizer.words, self._unsent_text
        tokens = find_delta_tokens(words, text, partial_text) if self.options.delta_tokens else ()
        self.listener.on_text(text, consumed_samples, partial_text, tokens)

    def _finish_transcript(self, total_samples: int) -> None:
        if self._unsent_text:
            self._send_text(is_final=True)
        words = offset_and_respace_words("", self._detokenizer.words)
        duration = total_samples / SAMPLE_RATE
        # Words that were emitted in the tail padding are moved to the audio's last frame.
        last_frame_start = max(0.0, duration - ENCODER_FRAME_SAMPLES / SAMPLE_RATE)
        for word in takewhile(lambda word: word.end > duration, reversed(words)):
            word.start, word.end = min(word.start, last_frame_start), duration
        transcript = Transcript(words=words)
        if words:
            languages = [self._language] if self._language else self._detokenizer.languages
            transcript.add_languages(languages)
        self.complete(transcript)
