"""Word error rate (WER), with Whisper's text normalizers."""

import functools
import re
from collections import Counter
from collections.abc import Callable

import jiwer

from models.text.words import is_unspaced

_ENGLISH_PATTERN = re.compile(r"english|en([-_].+)?", re.IGNORECASE)


def normalize_for_wer(text: str, language: str | None = None) -> str:
    """Return the words of `text` that WER compares, separated by single spaces.

    English gets Whisper's English normalizer; any other or unknown `language` gets its basic one.
    Each digit, and each character of a script without spaces, counts as one word. The English
    normalizer merges "one two three" into "123", which would hide all but one error in a digit
    sequence.
    """
    is_english = bool(language and _ENGLISH_PATTERN.fullmatch(language))
    normalized = _load_normalizer(is_english)(text)
    if is_english:
        # The normalizer writes "one" for a lone 1, and "1" next to another digit.
        normalized = re.sub(r"\bone\b", "1", normalized)
    spaced = (f" {char} " if char.isdigit() or is_unspaced(char) else char for char in normalized)
    return " ".join("".join(spaced).split())


def align_words(reference: str, transcript: str, language: str | None = None) -> jiwer.WordOutput:
    """Normalize both texts, and return their word alignment and error counts."""
    return jiwer.process_words(
        normalize_for_wer(reference, language), normalize_for_wer(transcript, language)
    )


def compute_wer(pair_counts: Counter[tuple[str, str]], language: str | None = None) -> float | None:
    """Return the WER as a fraction, or None if the references have no words.

    `pair_counts` holds the number of occurrences of each (reference, transcript) pair.
    """
    error_count = word_count = 0
    for (reference, transcript), count in pair_counts.items():
        alignment = align_words(reference, transcript, language)
        error_count += count * (
            alignment.substitutions + alignment.deletions + alignment.insertions
        )
        word_count += count * (alignment.substitutions + alignment.deletions + alignment.hits)
    return error_count / word_count if word_count else None


@functools.cache
def _load_normalizer(is_english: bool) -> Callable[[str], str]:
    # Importing transformers takes seconds, so only a run that has reference texts does it.
    from transformers.models.whisper import english_normalizer

    if is_english:
        # The British-to-American spelling table ships only with Whisper's checkpoints. Without
        # it, the score needs no download and is the same on every machine.
        return english_normalizer.EnglishTextNormalizer(english_spelling_mapping={})
    return english_normalizer.BasicTextNormalizer()
