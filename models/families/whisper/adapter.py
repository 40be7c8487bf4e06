"""Whisper's steps around generation: encoding, language detection and word alignment."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cuda_cache.arena import ROWS, TensorSpec
from cuda_cache.lease import Lease
from cuda_cache.stage import make_buckets
from models.autoregressive.detokenizer import DetokenizedOutput
from models.autoregressive.kv_cache import KV_PADDING_SLOTS
from models.autoregressive.recognizer import EncodedPrompt, OutputHeader
from models.autoregressive.rows import Column, PositionRow, StageRow
from models.batching.coroutine_batching import allocate_rows
from models.context import ModelContext
from models.families.whisper.alignment import compute_alignment_scores, find_start_frames
from models.families.whisper.encoder import (
    ENCODER_FRAME_SAMPLES,
    WINDOW_FRAMES,
    AudioEncoder,
    make_frame_groups,
)
from models.families.whisper.language_decoder import SLICE_FRAMES, WINDOW_SLICES, LanguageDecoder
from models.families.whisper.tokens import SpecialTokens
from models.features.mel import STFT_WINDOW_SAMPLES
from models.features.padding import reflect_pad
from models.redecoding.interface import SliceProbabilities
from models.types import MAX_WINDOW_SAMPLES, SAMPLE_RATE, DecodeOptions

MAX_ALIGNMENT_TOKENS = 256
MIN_CANDIDATE_PROBABILITY = 1e-30  # keeps a candidate above the masked languages after underflow


class _EncodeRow(StageRow[Column]):
    kv_offset: Column
    audio_frames: Column  # the encoder frames before the window's padding


class _EncodedWindow(NamedTuple):
    kv_offset: int
    no_speech_prob: float
    language_probs: np.ndarray  # [1 + WINDOW_SLICES, languages]: the window, then each slice


class WhisperAdapter:
    """A `FamilyAdapter` and a `LanguageDetector`.

    `max_positions` limits the prompt and output tokens together.
    With `group_padding`, the encoder merges padding frames, so its shapes depend on the audio.
    """

    def __init__(
        self,
        context: ModelContext,
        *,
        encoder: AudioEncoder,
        text_decoder: LanguageDecoder,
        special_tokens: SpecialTokens,
        max_positions: int,
        group_padding: bool,
    ) -> None:
        self.text_decoder = text_decoder
        self._encoder = encoder
        self._special_tokens = special_tokens
        self._max_positions = max_positions
        self._group_padding = group_padding
        self._languages = list(special_tokens.language_ids)
        self._language_token_ids = context.memory.load_weight(
            torch.tensor(list(special_tokens.language_ids.values())), torch.int64
        )
        self._kv_queue = context.add_allocation_queue(text_decoder.kv_pool)
        pcm_spec = TensorSpec((ROWS, MAX_WINDOW_SAMPLES + STFT_WINDOW_SAMPLES), torch.int16)
        encode_stage = context.memory.add_stage(
            "encode",
            self._run_encode,
            [pcm_spec, _EncodeRow.make_spec()],
            make_buckets(context.profile.max_batch_windows, steps_per_doubling=4),
        )
        align_stage = context.memory.add_stage(
            "align",
            self._run_align,
            [PositionRow.make_spec()],
            make_buckets(MAX_ALIGNMENT_TOKENS, min_size=32),
        )
        self._encode_stage = context.add_async_stage(encode_stage)
        self._align_stage = context.add_async_stage(align_stage, max_items=1)

    async def encode_audio(
        self, samples: np.ndarray, options: DecodeOptions, max_new_tokens: int, kv_lease: Lease
    ) -> EncodedPrompt:
        context_tokens = self._special_tokens.build_context_tokens(options)
        prompt_length = len(context_tokens) + len(self._special_tokens.build_task_tokens("en"))
        max_new_tokens = min(
            max_new_tokens, self._max_positions // 2, self._max_positions - prompt_length - 1
        )
        window = await self._encode_window(samples, prompt_length + max_new_tokens, kv_lease)
        probabilities = self._mask_other_languages(window.language_probs, options)
        index = int(probabilities[0].argmax())
        if options.language:
            index = self._languages.index(options.language)
        language = self._languages[index]
        task_tokens = self._special_tokens.build_task_tokens(language, options.translate)
        return EncodedPrompt(
            samples=samples,
            kv_lease=kv_lease,
            kv_offset=window.kv_offset,
            tokens=context_tokens + task_tokens,
            max_new_tokens=max_new_tokens,
            language=language,
            no_speech_prob=window.no_speech_prob,
            language_probability=float(probabilities[0, index] / (probabilities[0].sum() or 1)),
            slice_probabilities=_summarize_slices(probabilities[1:], index),
        )

    async def detect_language(self, samples: np.ndarray) -> dict[str, float]:
        with Lease() as lease:
            window = await self._encode_window(samples, token_count=1, kv_lease=lease)
        return dict(zip(self._languages, window.language_probs[0].tolist()))

    def parse_header(self, prompt: EncodedPrompt, output_tokens: list[int]) -> OutputHeader:
        return OutputHeader(language=prompt.language)

    async def align_words(
        self, prompt: EncodedPrompt, output: DetokenizedOutput, language: str | None
    ) -> bool:
        # The query that predicts a token attends to its audio, and is one position before it.
        # One more query marks the end of the last word.
        first_position = len(prompt.tokens) - 1
        rows = [
            PositionRow(kv_offset=prompt.kv_offset, position=first_position + index).pack()
            for index in range(output.token_spans[-1].stop_index + 1)
        ]
        scores = await self._align_stage(rows)
        audio_frames = math.ceil(len(prompt.samples) / ENCODER_FRAME_SAMPLES)
        start_frames = find_start_frames(scores[:, :audio_frames])
        start_times = (start_frames * ENCODER_FRAME_SAMPLES / SAMPLE_RATE).tolist()
        for word, span in zip(output.words, output.token_spans):
            word.start, word.end = start_times[span.start_index], start_times[span.stop_index]
        return True

    def _mask_other_languages(
        self, probabilities: np.ndarray, options: DecodeOptions
    ) -> np.ndarray:
        """Zero the columns of `probabilities` that `options.candidate_languages` excludes."""
        if not options.candidate_languages:
            return probabilities
        is_candidate = [language in options.candidate_languages for language in self._languages]
        return np.where(is_candidate, probabilities.clip(min=MIN_CANDIDATE_PROBABILITY), 0)

    async def _encode_window(
        self, samples: np.ndarray, token_count: int, kv_lease: Lease
    ) -> _EncodedWindow:
        """Allocate KV slots for the audio and `token_count` tokens, and encode `samples`."""
        slot_count = WINDOW_FRAMES + token_count + KV_PADDING_SLOTS
        kv_offset = await allocate_rows(self._kv_queue, kv_lease, slot_count) + WINDOW_FRAMES
        row = _EncodeRow(kv_offset=kv_offset, audio_frames=len(samples) // ENCODER_FRAME_SAMPLES)
        pcm = reflect_pad(samples, MAX_WINDOW_SAMPLES, STFT_WINDOW_SAMPLES // 2)
        [output] = await self._encode_stage([row.pack()], pcm)
        return _EncodedWindow(
            kv_offset=kv_offset,
            no_speech_prob=float(output[0]),
            language_probs=output[1:].reshape(1 + WINDOW_SLICES, -1),
        )

    def _run_encode(self, pcm: Tensor, rows: Tensor) -> Tensor:
        """Write the cross-attention KV.

        Return [rows, 1 + (1 + WINDOW_SLICES) * languages]: the probability of no speech, then
        `_EncodedWindow.language_probs`.
        """
        columns = _EncodeRow(*rows.T.contiguous())
        kv_offsets, decoder = columns.kv_offset, self.text_decoder
        group_sizes, slice_count = None, WINDOW_SLICES
        if self._group_padding:
            audio_frames = int(columns.audio_frames.max())
            group_sizes = make_frame_groups(audio_frames)
            slice_count = math.ceil(audio_frames / SLICE_FRAMES)
        decoder.write_cross_kv(self._encoder(pcm, group_sizes), group_sizes, kv_offsets)
        start_id = self._special_tokens.start_of_transcript_id
        hidden = decoder.forward_first_token(start_id, kv_offsets, slice_count)
        logits = decoder.output_layer.forward_without_bias(hidden)  # the bias masks special tokens
        logits = logits.unflatten(0, (len(rows), -1))
        window_probs = logits[:, 0].softmax(1, dtype=torch.float32)
        no_speech_probs = window_probs[:, self._special_tokens.no_speech_id, None]
        language_probs = logits[:, :, self._language_token_ids].softmax(2, dtype=torch.float32)
        language_probs = F.pad(language_probs, (0, 0, 0, WINDOW_SLICES - slice_count))
        return torch.cat([no_speech_probs, language_probs.flatten(1)], 1)

    def _run_align(self, rows: Tensor) -> Tensor:
        columns = PositionRow(*rows.unbind(1))
        return compute_alignment_scores(self.text_decoder, columns.kv_offset, columns.position)


def _summarize_slices(probabilities: np.ndarray, language_index: int) -> SliceProbabilities:
    """Reduce `probabilities` [slices, languages] to the window's language and the best other."""
    others = probabilities.copy()
    others[:, language_index] = 0
    return SliceProbabilities(same=probabilities[:, language_index], other=others.max(1))
