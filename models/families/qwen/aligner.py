"""Qwen3-ForcedAligner, which classifies two timestamp tokens after each word in one prefill."""

import numpy as np
from transformers.models.qwen3_asr import processing_qwen3_asr as processing

from cuda_cache.lease import Lease
from models.autoregressive.decoder import Prefiller
from models.auxiliary.interface import Aligner
from models.context import ModelContext
from models.families.qwen.alignment_units import assign_word_times, split_units
from models.families.qwen.audio_prompt import build_network
from models.families.qwen.checkpoint_format import is_aligner, load_transformers_model
from models.families.qwen.template import LANGUAGE_NAMES
from models.families.qwen.text_decoder import MAX_TEXT_TOKENS
from models.loading.checkpoint import Checkpoint, CheckpointError
from models.loading.tokenizer import HuggingFaceTokenizer
from models.types import SAMPLE_RATE, Word

TIMESTAMP_CLASS_MS = 80


class ForcedAligner(Aligner):
    def __init__(self, checkpoint: Checkpoint, context: ModelContext) -> None:
        if not is_aligner(checkpoint):
            raise CheckpointError(f"{checkpoint.name} is not a Qwen3 forced aligner")
        super().__init__(context)
        split_units(
            [Word("あ", 0, 0, [])], "ja"
        )  # loads nagisa, which would block a request for 2 s
        self._tokenizer = HuggingFaceTokenizer(checkpoint.directory)
        self._prompt_encoder, text_decoder = build_network(
            load_transformers_model(checkpoint),
            context,
            precision="auto",
            max_sequences=context.profile.max_batch_windows,
        )
        self._prefiller = Prefiller(text_decoder, context)
        self._audio_start_id, self._audio_end_id, self._timestamp_id = (
            self._tokenizer.encode_with_control_tokens("<|audio_start|><|audio_end|><timestamp>")
        )

    async def align_words(
        self, words: list[Word], samples: np.ndarray, language: str | None
    ) -> bool:
        if LANGUAGE_NAMES.get(language or "") not in processing.FORCED_ALIGNER_LANGUAGES:
            return False
        units = split_units(words, language)
        suffix = self._build_suffix(units)
        if not units:
            return True  # only punctuation, which has no time of its own
        if len(suffix) >= MAX_TEXT_TOKENS:
            return False
        times_ms = await self._classify_timestamps(samples, suffix) * TIMESTAMP_CLASS_MS
        monotonic_times = np.array(processing._fix_timestamps(times_ms)) / 1000
        unit_times = monotonic_times.clip(max=len(samples) / SAMPLE_RATE).reshape(-1, 2)
        assign_word_times(words, units, unit_times)
        return True

    def _build_suffix(self, units: list[str]) -> list[int]:
        """Return the tokens after the audio: each unit, and two timestamps."""
        tokens = [self._audio_end_id]
        for unit in units:
            tokens += [*self._tokenizer.encode(unit), self._timestamp_id, self._timestamp_id]
        return tokens

    async def _classify_timestamps(self, samples: np.ndarray, suffix: list[int]) -> np.ndarray:
        """Return the class of each timestamp token in `suffix`."""
        with Lease() as lease:
            kv_offset, tokens = await self._prompt_encoder.encode_prompt(
                samples,
                prefix=[self._audio_start_id],
                suffix=suffix,
                max_new_tokens=0,
                kv_lease=lease,
            )
            await self._prefiller.prefill(kv_offset, tokens)
            timestamp_slots = [
                slot for slot, token in enumerate(tokens, kv_offset) if token == self._timestamp_id
            ]
            sampled = await self._prefiller.sample_tokens(timestamp_slots)
        return np.array([timestamp_class for timestamp_class, _ in sampled])
