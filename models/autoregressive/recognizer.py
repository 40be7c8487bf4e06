"""A `WindowRecognizer` for models that generate text one token at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cuda_cache.lease import Lease
from models.autoregressive.decoder import Decoder, GenerationResult
from models.autoregressive.detokenizer import DetokenizedOutput, detokenize_output
from models.loading.tokenizer import Tokenizer
from models.redecoding.interface import Hypothesis, SliceProbabilities
from models.text.languages import Detection
from models.types import SAMPLE_RATE, DecodeOptions, Transcript

MAX_HEADER_TOKENS = 24


@dataclass(frozen=True, kw_only=True)
class EncodedPrompt:
    """A decoder prompt whose audio has been encoded into the KV cache."""

    samples: np.ndarray
    kv_lease: Lease  # owns the sequence's KV slots
    kv_offset: int
    tokens: list[int]
    max_new_tokens: int
    language: str | None  # None if the output's header will name it
    no_speech_prob: float = 0.0
    language_probability: float = 1.0
    slice_probabilities: SliceProbabilities | None = None


@dataclass(frozen=True, kw_only=True)
class OutputHeader:
    """The generated tokens that precede the text."""

    language: str | None
    token_count: int = 0


class FamilyAdapter(Protocol):
    """The steps before and after generation, which differ between model families."""

    async def encode_audio(
        self, samples: np.ndarray, options: DecodeOptions, max_new_tokens: int, kv_lease: Lease
    ) -> EncodedPrompt:
        """Allocate a sequence's KV slots under `kv_lease`, and encode the int16 `samples`."""

    def parse_header(self, prompt: EncodedPrompt, output_tokens: list[int]) -> OutputHeader: ...

    async def align_words(
        self, prompt: EncodedPrompt, output: DetokenizedOutput, language: str | None
    ) -> bool:
        """Set the times of `output.words` in seconds, or return False if that is not supported."""


class AutoregressiveRecognizer:
    """Encodes a window with `adapter`, and generates its text with `decoder`.

    The rates are tokens per second of audio. `max_tokens_per_second` limits the output. A sequence
    starts with KV slots for `initial_tokens_per_second`, and is restarted if it needs more.
    """

    def __init__(
        self,
        *,
        adapter: FamilyAdapter,
        decoder: Decoder,
        tokenizer: Tokenizer,
        max_tokens_per_second: float,
        initial_tokens_per_second: float = math.inf,
        may_skip_speech: bool = False,
    ) -> None:
        self.adapter = adapter
        self.decoder = decoder
        self.tokenizer = tokenizer
        self.may_skip_speech = may_skip_speech
        self._max_tokens_per_second = max_tokens_per_second
        self._initial_tokens_per_second = min(initial_tokens_per_second, max_tokens_per_second)

    async def recognize_window(
        self, samples: np.ndarray, options: DecodeOptions, draft: Sequence[int]
    ) -> Hypothesis:
        with Lease() as lease:
            prompt, result = await self._generate(samples, options, draft, lease)
            header = self.adapter.parse_header(prompt, result.tokens)
            output = detokenize_output(
                result,
                self.tokenizer,
                start_index=header.token_count,
                duration_seconds=len(samples) / SAMPLE_RATE,
            )
            is_aligned = False
            if output.words and options.word_timestamps:
                is_aligned = await self.adapter.align_words(prompt, output, header.language)
        transcript = Transcript(
            words=output.words,
            language=header.language,
            no_speech_prob=prompt.no_speech_prob,
            has_word_timestamps=is_aligned,
        )
        return Hypothesis(
            transcript=transcript,
            tokens=result.tokens,
            is_reliable=result.is_complete,
            detection=_get_detection(prompt, header, result),
            slice_probabilities=prompt.slice_probabilities,
        )

    async def detect_language(self, samples: np.ndarray) -> dict[str, float]:
        """Generate only the header. This is a `LanguageDetector` for a model that has one."""
        with Lease() as lease:
            prompt = await self.adapter.encode_audio(
                samples, DecodeOptions(), MAX_HEADER_TOKENS, lease
            )
            result = await self.decoder.generate(
                prompt.kv_offset, prompt.tokens, max_new_tokens=prompt.max_new_tokens
            )
        header = self.adapter.parse_header(prompt, result.tokens)
        detection = _get_detection(prompt, header, result)
        return dict([detection]) if detection else {}

    def get_token_limit(self, sample_count: int) -> int:
        """Return the maximum number of tokens to generate for `sample_count` samples."""
        return _compute_token_count(self._max_tokens_per_second, sample_count)

    async def _generate(
        self, samples: np.ndarray, options: DecodeOptions, draft: Sequence[int], lease: Lease
    ) -> tuple[EncodedPrompt, GenerationResult]:
        """Generate under `lease`. An output that fills its KV slots becomes a retry's draft."""
        token_limit = self.get_token_limit(len(samples))
        tokens_per_attempt = _compute_token_count(self._initial_tokens_per_second, len(samples))
        while True:
            max_new_tokens = min(token_limit, len(draft) + tokens_per_attempt)
            kv_lease = Lease()
            lease.add_cleanup(kv_lease.release)
            prompt = await self.adapter.encode_audio(samples, options, max_new_tokens, kv_lease)
            result = await self.decoder.generate(
                prompt.kv_offset, prompt.tokens, max_new_tokens=prompt.max_new_tokens, draft=draft
            )
            if result.is_complete or max_new_tokens == token_limit:
                return prompt, result
            kv_lease.release()
            draft = result.tokens


def _get_detection(
    prompt: EncodedPrompt, header: OutputHeader, result: GenerationResult
) -> Detection | None:
    if not header.language:
        return None
    header_probability = math.exp(sum(result.logprobs[: header.token_count]))
    return Detection(header.language, prompt.language_probability * header_probability)


def _compute_token_count(tokens_per_second: float, sample_count: int) -> int:
    """Count one extra second, so that very short audio is not truncated."""
    return math.ceil(tokens_per_second * (1 + sample_count / SAMPLE_RATE))
