"""Finds the speech that the VAD detected and that no word of a transcript covers."""

import math
from typing import NamedTuple

import numpy as np

from models.redecoding.timestamps import (
    VAD_WINDOW_SECONDS,
    Segments,
    count_digits,
    get_word_times,
)
from models.redecoding.window import Window
from models.types import Word

# The uncovered speech that counts as skipped. Word times are imprecise, so more is required within
# a segment that has words.
MIN_SKIPPED_SEGMENT_SECONDS = 0.25
MIN_SKIPPED_SPEECH_SECONDS = 0.8
# A model omits the first words, however short, if it takes its prompt for their transcript.
MIN_SKIPPED_PROMPT_SECONDS = 0.1
SPAN_PADDING_SECONDS = 0.2
MAX_ALIGNMENT_DIFFERENCE_SECONDS = 0.06  # between the times of one word in two passes
# A word lasts at most this long, plus the time of its characters. The rest of its span is skipped
# speech that the alignment assigned to it.
MAX_WORD_BASE_SECONDS = 0.35
MAX_CHARACTER_SECONDS = 0.05
MAX_DIGIT_SECONDS = 1.0


class SkippedSpan(NamedTuple):
    """The audio to decode again, in seconds. A word that ends after `max_word_end` is not new."""

    start: float
    end: float
    max_word_end: float
    word_index: int  # of the word that follows the skipped speech


def find_skipped_spans(words: list[Word], window: Window, has_prompt: bool) -> list[SkippedSpan]:
    """Return at most one span for each gap around `words`, which are nonempty and clamped."""
    speech_times = window.speech_times
    starts, ends = _get_covered_times(words)
    gap_starts, gap_ends = np.append(0, ends), np.append(starts, np.inf)
    window_counts = speech_times.searchsorted(gap_ends) - speech_times.searchsorted(gap_starts)
    is_candidate = window_counts * VAD_WINDOW_SECONDS >= MIN_SKIPPED_SEGMENT_SECONDS
    is_candidate[0] |= has_prompt
    spans = []
    for index in np.flatnonzero(is_candidate).tolist():
        gap_start, gap_end = float(gap_starts[index]), float(gap_ends[index])
        follows_prompt = has_prompt and index == 0
        min_seconds = MIN_SKIPPED_PROMPT_SECONDS if follows_prompt else MIN_SKIPPED_SPEECH_SECONDS
        if speech := _find_speech_in_gap(window.segments, gap_start, gap_end, min_seconds):
            start = max(gap_start, speech[0] - SPAN_PADDING_SECONDS)
            end = min(gap_end, speech[1] + SPAN_PADDING_SECONDS)
            span = SkippedSpan(start=start, end=end, max_word_end=math.inf, word_index=index)
            if follows_prompt or (index < len(words) and words[index].start < end):
                span = _include_word(span, words[index])
            spans.append(span)
    return spans


def _find_speech_in_gap(
    segments: Segments, gap_start: float, gap_end: float, min_partial_seconds: float
) -> tuple[float, float] | None:
    """Return the times of the whole segments, and the long parts of segments, in a gap."""
    starts, ends = segments.starts.clip(gap_start, gap_end), segments.ends.clip(gap_start, gap_end)
    is_whole = (starts == segments.starts) & (ends == segments.ends)
    min_seconds = np.where(is_whole, MIN_SKIPPED_SEGMENT_SECONDS, min_partial_seconds)
    indices = np.flatnonzero(ends - starts >= min_seconds)
    return (float(starts[indices[0]]), float(ends[indices[-1]])) if len(indices) else None


def _include_word(span: SkippedSpan, word: Word) -> SkippedSpan:
    """Extend `span` past a `word` whose start is unknown, as it was aligned to skipped speech."""
    return span._replace(
        end=word.end + SPAN_PADDING_SECONDS,
        max_word_end=word.end - MAX_ALIGNMENT_DIFFERENCE_SECONDS,
    )


def _get_covered_times(words: list[Word]) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and ends of `words`, without the start of any that is implausibly long."""
    starts, ends = get_word_times(words)
    character_counts = np.array([len(word.text) for word in words])
    min_starts = ends - MAX_WORD_BASE_SECONDS - MAX_CHARACTER_SECONDS * character_counts
    for index in np.flatnonzero(starts < min_starts).tolist():
        min_starts[index] -= MAX_DIGIT_SECONDS * count_digits(words[index].text)
    return np.maximum(starts, min_starts), ends
