"""Decodes a short live turn together with the end of the turn that it continues.

The VAD ends a turn at a pause, often within a sentence. Alone, the few words that follow are
misrecognised more often than in a file, and may be detected as another language.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from models.redecoding.interface import Hypothesis, Transcriber
from models.text.words import offset_and_respace_words
from models.types import SAMPLE_RATE, DecodeOptions

CONTEXT_SAMPLES = 6 * SAMPLE_RATE
MAX_SHORT_TURN_SAMPLES = 6 * SAMPLE_RATE  # a longer turn has enough context of its own


async def transcribe_with_context(
    transcriber: Transcriber,
    samples: np.ndarray,
    options: DecodeOptions,
    *,
    draft: Sequence[int],
    context_samples: np.ndarray | None,
) -> Hypothesis:
    """Return the final hypothesis for `samples`, which directly follow `context_samples`.

    If `context_samples` is given, the recognizer must have word timestamps.
    """
    if context_samples is not None and len(samples) <= MAX_SHORT_TURN_SAMPLES:
        joined = await transcriber.transcribe_window(
            np.concatenate([context_samples, samples]),
            structs.replace(options, word_timestamps=True),
        )
        if hypothesis := _remove_context_words(joined, len(context_samples) / SAMPLE_RATE):
            return hypothesis
    return await transcriber.transcribe_window(samples, options, draft=draft)


def _remove_context_words(joined: Hypothesis, context_seconds: float) -> Hypothesis | None:
    """Return the part of `joined` after the context, or None if it has no words or language."""
    transcript = joined.transcript
    words = [word for word in transcript.words if (word.start + word.end) / 2 > context_seconds]
    if not words or transcript.other_languages:
        return None
    words = offset_and_respace_words("", words, -context_seconds)
    for word in words:
        word.start = max(word.start, 0.0)
    return replace(joined, transcript=structs.replace(transcript, words=words))
