"""Maps words to the units of text that Qwen's forced aligner was trained on, and back."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from transformers.models.qwen3_asr import processing_qwen3_asr as processing

from models.types import Word, join_words

TIME_DECIMALS = 3
_EPSILON = 1e-6  # in characters: separates the end of a unit from the start of the next


def split_units(words: Sequence[Word], language: str | None) -> list[str]:
    """Return the units of `words` as Qwen's own code does: without punctuation, and never empty.

    A unit is a Chinese character, a Japanese word, or else the text between two spaces.
    """
    # transformers splits Korean with an untrained tokenizer, which splits at spaces only.
    language_name = "Japanese" if language == "ja" else None
    split_words = processing.Qwen3ASRProcessor.split_words_for_alignment
    return split_words(None, join_words(words), language_name)  # the method does not use `self`


def assign_word_times(words: Sequence[Word], units: Sequence[str], unit_times: np.ndarray) -> None:
    """Set the times of `words` from `unit_times` [units, 2], the start and end of each unit.

    Words that share a unit divide its time. A word of punctuation alone is empty, and follows the
    previous word.
    """
    unit_offsets = np.cumsum([0, *map(_count_characters, units)])
    word_offsets = np.cumsum([0, *(_count_characters(word.text) for word in words)])
    # Each unit is a linear piece from its first to its last character, and pauses lie between.
    positions = np.stack([unit_offsets[:-1] + _EPSILON, unit_offsets[1:] - _EPSILON], 1).ravel()
    starts = np.interp(word_offsets[:-1] + _EPSILON, positions, unit_times.ravel())
    ends = np.interp(word_offsets[1:] - _EPSILON, positions, unit_times.ravel())
    for word, start, end in zip(words, np.minimum(starts, ends).tolist(), ends.tolist()):
        word.start, word.end = round(start, TIME_DECIMALS), round(end, TIME_DECIMALS)


def _count_characters(text: str) -> int:
    """Count the characters that units keep, after the normalisation that Japanese ones undergo."""
    return sum(map(processing._is_kept_char, unicodedata.normalize("NFKC", text)))
