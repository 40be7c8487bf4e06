"""One pass over a window: encode it into a slot, and decode the slot's frames."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from cuda_cache.arena import ROWS, CapacityRequest, TensorSpec
from cuda_cache.lease import Lease
from cuda_cache.stage import make_buckets, make_int_spec
from models.batching.coroutine_batching import allocate_rows
from models.conformer.blocks import ENCODER_FRAME_SAMPLES
from models.conformer.full_context.encoder import FullContextEncoder
from models.conformer.full_context.packing import (
    BLOCK_FRAMES,
    BLOCK_SAMPLES,
    MAX_CLIP_BLOCKS,
    MAX_CLIP_FRAMES,
    PackedClips,
    count_blocks,
    count_frames,
)
from models.conformer.heads.head import DecodeBudget, Head, TokenSpan
from models.conformer.heads.keywords import KeywordTokenizer, add_keyword_stage, make_keyword_rows
from models.conformer.heads.layout import DecodeColumn
from models.context import ModelContext
from models.families.parakeet.padding import get_silence_padding
from models.features.padding import get_silence
from models.loading.tokenizer import Tokenizer
from models.redecoding.interface import Hypothesis
from models.text.words import WordBuilder, offset_and_respace_words
from models.types import SAMPLE_RATE, DecodeOptions, Transcript, Word

SLOTS_PER_BATCH_WINDOW = 16
DECODE_BUDGET = DecodeBudget(window_frames=4, iteration_count=32)


class EncodeColumn(IntEnum):
    """The encode stage's input, with one row per block of a clip."""

    SLOT = 0
    BLOCK_INDEX = 1
    SAMPLE_COUNT = 2


class ParakeetRecognizer:
    """A `WindowRecognizer`. It reports the requested language, because it detects none."""

    may_skip_speech = True  # most often a repeated word, or one of two languages

    def __init__(
        self, encoder: FullContextEncoder, head: Head, tokenizer: Tokenizer, context: ModelContext
    ) -> None:
        self._encoder = encoder
        self._head = head
        self._tokenizer = tokenizer
        self._keyword_tokenizer = KeywordTokenizer(tokenizer, head.blank_id)
        memory, batch_windows = context.memory, context.profile.max_batch_windows
        slots = CapacityRequest(SLOTS_PER_BATCH_WINDOW * batch_windows)
        self.pool = memory.create_pool("windows", head.get_pool_specs(MAX_CLIP_FRAMES), slots)
        self._slot_queue = context.add_allocation_queue(self.pool)
        encode_stage = memory.add_stage(
            "encode",
            self._run_encoder,
            [TensorSpec((ROWS, BLOCK_SAMPLES), torch.int16), make_int_spec(len(EncodeColumn))],
            make_buckets(batch_windows * MAX_CLIP_BLOCKS, min_size=16, steps_per_doubling=4),
        )
        decode_stage = memory.add_stage(
            "decode",
            self._run_head,
            [make_int_spec(len(DecodeColumn), torch.int32)],
            make_buckets(slots.requested, min_size=8),
        )
        self._encode = context.add_async_stage(encode_stage)
        self._decode = context.add_async_stage(decode_stage, is_iterative=True)
        self._store_keywords = context.add_async_stage(
            add_keyword_stage(memory, "keywords", self.pool)
        )

    async def recognize_window(
        self, samples: np.ndarray, options: DecodeOptions, draft: Sequence[int]
    ) -> Hypothesis:
        leading_samples, trailing_samples = get_silence_padding(len(samples))
        sample_count = leading_samples + len(samples) + trailing_samples
        with Lease() as lease:
            slot = await allocate_rows(self._slot_queue, lease, row_count=1)
            keyword_blocks = self._keyword_tokenizer.encode_blocks(options)
            has_keywords = len(keyword_blocks) > 0
            if has_keywords:
                rows = make_keyword_rows(slot, len(keyword_blocks)).tolist()
                await self._store_keywords(rows, [keyword_blocks])
            await self._encode_clip(slot, [get_silence(leading_samples), samples], sample_count)
            spans = await self._decode_clip(slot, count_frames(sample_count), has_keywords)
        words = self._build_words(spans, leading_samples, len(samples))
        transcript = Transcript(words=words, language=options.language)
        return Hypothesis(transcript=transcript, tokens=[span.token for span in spans])

    async def _encode_clip(self, slot: int, audio: list[np.ndarray], sample_count: int) -> None:
        """Encode `audio`, extended with zeros to `sample_count`, into the frames of `slot`."""
        block_count = count_blocks(sample_count)
        padding = get_silence(block_count * BLOCK_SAMPLES - sum(map(len, audio)))
        rows = [(slot, block_index, sample_count) for block_index in range(block_count)]
        await self._encode(rows, [*audio, padding])

    async def _decode_clip(
        self, slot: int, frame_count: int, has_keywords: bool
    ) -> list[TokenSpan]:
        row = [0] * len(DecodeColumn)
        row[DecodeColumn.SLOT] = slot
        row[DecodeColumn.END] = frame_count
        row[DecodeColumn.HAS_KEYWORDS] = has_keywords
        spans: list[TokenSpan] = []
        while row[DecodeColumn.CURSOR] < frame_count:
            [output] = await self._decode([row])
            row[DecodeColumn.CURSOR], new_spans = self._head.read_token_spans(output)
            row[DecodeColumn.POSITION] = frame_count  # nonzero, so the next step resumes
            spans += new_spans
        return spans

    def _build_words(
        self, spans: list[TokenSpan], leading_samples: int, sample_count: int
    ) -> list[Word]:
        """Return words with times in the unpadded audio, which has `sample_count` samples."""

        def get_seconds(frame: int) -> float:
            position = frame * ENCODER_FRAME_SAMPLES - leading_samples
            return min(max(position, 0), sample_count) / SAMPLE_RATE

        builder = WordBuilder()
        for span in spans:
            start, end = get_seconds(span.start_frame), get_seconds(span.end_frame)
            token_bytes = self._tokenizer.get_token_bytes(span.token)
            builder.add(span.token, token_bytes, span.logprob, start, end)
        return offset_and_respace_words("", builder.words)

    def _run_encoder(self, pcm: Tensor, rows: Tensor) -> None:
        slot, block_index = rows[:, EncodeColumn.SLOT], rows[:, EncodeColumn.BLOCK_INDEX]
        sample_count = rows[:, EncodeColumn.SAMPLE_COUNT]
        encoded = self._encoder(
            pcm, PackedClips(block_index=block_index, sample_count=sample_count)
        )
        frames_by_block = self.pool["frames"].unflatten(1, (-1, BLOCK_FRAMES))
        prompt_id = torch.zeros_like(slot)  # Parakeet has no language prompt
        frames_by_block[slot, block_index] = self._head.project_frames(encoded, prompt_id)

    def _run_head(self, rows: Tensor) -> Tensor:
        return self._head(rows, self.pool, DECODE_BUDGET)
