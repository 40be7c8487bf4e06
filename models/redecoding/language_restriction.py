"""Applies `candidate_languages` to a model that names its language in its own output."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from msgspec import structs

from models.redecoding.interface import Hypothesis, Transcriber
from models.redecoding.language_evidence import get_logprobs
from models.types import DecodeOptions

MAX_FORCED_PASSES = 4  # per window; later candidates are not tried


class RestrictingTranscriber:
    """If `inner` detects another language, forces each candidate and keeps the best score."""

    def __init__(self, inner: Transcriber) -> None:
        self._inner = inner

    async def transcribe_window(
        self,
        samples: np.ndarray,
        options: DecodeOptions,
        *,
        draft: Sequence[int] = (),
        is_final: bool = True,
    ) -> Hypothesis:
        hypothesis = await self._inner.transcribe_window(
            samples, options, draft=draft, is_final=is_final
        )
        if options.language or not hypothesis.transcript.has_unknown_language(
            options.candidate_languages
        ):
            return hypothesis
        forced_hypotheses = [
            await self._inner.transcribe_window(
                samples, structs.replace(options, language=language), is_final=is_final
            )
            for language in options.candidate_languages[:MAX_FORCED_PASSES]
        ]
        return max(forced_hypotheses, key=_compute_score)


def _compute_score(hypothesis: Hypothesis) -> float:
    logprobs = get_logprobs(hypothesis.transcript.words)
    return fmean(logprobs) if logprobs and hypothesis.is_reliable else -math.inf
