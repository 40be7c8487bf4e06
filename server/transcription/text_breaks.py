"""Finds where text may be broken into sentences and lines, in any script."""

import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from itertools import accumulate, pairwise

import budoux
import regex
import sentencex
from icu4py.breakers import CharacterBreaker, LineBreaker, SentenceBreaker, WordBreaker

from models.text.words import is_unspaced

DEFAULT_LANGUAGE = "en"
LINE_BREAK_LOCALE = "und@lb=strict"  # no line starts with a small kana or a prolonged sound mark
# sentencex lists these as abbreviations, but in speech they are words that often end a sentence.
ORDINARY_WORDS = frozenset(["art", "ill", "mar", "may", "me", "miss", "no", "ok", "te", "va"])
_CLAUSE_END = regex.compile(r"[\p{Terminal_Punctuation}…][\s\p{Pe}\p{Pf}\"']*$")
_TRAILING_OPENING_PUNCTUATION = regex.compile(r"[\p{Ps}\p{Pi}]+$")
_LOWER_CASE_LETTER = regex.compile(r"\p{Lowercase}")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")


class Break(Enum):
    """What precedes a line break opportunity."""

    SENTENCE = auto()
    CLAUSE = auto()
    WORD = auto()  # or a phrase, in Japanese
    WEAK = auto()  # an abbreviation, or part of a word


def count_columns(text: str) -> int:
    """Return the display width of `text`: one column per grapheme cluster, or two if it is wide."""
    if text.isascii():
        return len(text)
    clusters = CharacterBreaker(text, "und")
    return sum(2 if unicodedata.east_asian_width(cluster[0]) in "WF" else 1 for cluster in clusters)


def find_breaks(text: str, languages: Sequence[str]) -> dict[int, Break]:
    """Map the offset of each line break opportunity inside `text` to its type, in order.

    An offset is before any spaces at the break. `languages` are the ISO 639 codes of `text`.
    """
    languages = languages or [DEFAULT_LANGUAGE]
    sentence_ends = {end for language in languages for end in _find_sentence_ends(text, language)}
    word_ends = _find_unspaced_word_ends(text, languages)
    breaks, start = {}, 0
    for unit, next_unit in pairwise(LineBreaker(text, LINE_BREAK_LOCALE)):
        content, end = unit.rstrip(), start + len(unit)
        # French has a space before a closing quote, so a sentence can end inside a unit.
        if not sentence_ends.isdisjoint(range(start + 1, end + 1)):
            is_abbreviation = _is_abbreviation(unit, next_unit, languages)
            break_type = Break.WEAK if is_abbreviation else Break.SENTENCE
        elif content == unit and end not in word_ends:
            break_type = Break.WEAK
        elif _CLAUSE_END.search(content):
            is_abbreviation = content.endswith(".") and content[-2:-1].isalpha()
            break_type = Break.WEAK if is_abbreviation else Break.CLAUSE
        else:
            break_type = Break.WORD
        if content:
            breaks[start + len(content)] = break_type
        start = end
    return breaks


def wrap_lines(text: str, languages: Sequence[str], max_columns: int) -> list[str]:
    """Wrap `text` between words into the fewest lines of `max_columns`, balanced in width.

    A longer word is broken where Unicode allows it, and otherwise exceeds `max_columns`.
    """
    text = " ".join(text.split())
    if count_columns(text) <= max_columns:
        return [text]
    offsets = _select_wrap_offsets(text, find_breaks(text, languages), max_columns)
    units = [text[start:end] for start, end in pairwise(offsets)]
    widths = [count_columns(unit) for unit in units]
    line_count = len(_fill_lines(units, widths, max_columns))
    balanced_columns = bisect_left(
        range(max_columns),
        True,
        key=lambda columns: len(_fill_lines(units, widths, columns)) <= line_count,
    )
    return _fill_lines(units, widths, balanced_columns)


def _find_sentence_ends(text: str, language: str) -> list[int]:
    """Return the offsets at which Unicode's rules end a sentence, which ignore abbreviations."""
    if text.islower():  # the rules end no sentence at a period before a lower-case letter
        text = _LOWER_CASE_LETTER.sub("A", text)
    # The rules attach an opening quote to the previous sentence, unless a space precedes it.
    return [
        start + len(_TRAILING_OPENING_PUNCTUATION.sub("", text[start:end]))
        for start, end in SentenceBreaker(text, language).segments()
    ]


def _find_unspaced_word_ends(text: str, languages: Sequence[str]) -> set[int]:
    """Return the offsets of the word boundaries that are next to a script without spaces."""
    if not any(map(is_unspaced, text)):
        return set()
    # ICU's dictionary separates Japanese suffixes and inflections from their stems.
    is_japanese = "ja" in languages or _KANA.search(text)
    words = _load_japanese_parser().parse(text) if is_japanese else WordBreaker(text, "und")
    ends = accumulate(map(len, words))
    return {end for end in ends if any(map(is_unspaced, text[end - 1 : end + 1]))}


@cache
def _load_japanese_parser() -> budoux.Parser:
    return budoux.load_default_japanese_parser()


def _is_abbreviation(word: str, next_word: str, languages: Sequence[str]) -> bool:
    """Return whether the sentence continues after `word`, where Unicode's rules would end it."""
    stem, period, suffix = word.rpartition(".")
    if not period or suffix.strip():
        return False
    if stem.lower() in ORDINARY_WORDS:
        return next_word[0].isdigit()  # as in "No. 5"
    if word.istitle():  # English titles also occur in other languages, and in translations
        languages = [*languages, DEFAULT_LANGUAGE]
    # Only two words are passed, because sentencex ends no sentence inside a quotation.
    return any(len(sentencex.segment(language, word + next_word)) == 1 for language in languages)


def _select_wrap_offsets(text: str, breaks: dict[int, Break], max_columns: int) -> list[int]:
    """Return the offsets of both ends of `text`, its words, and the parts of overlong words."""
    word_offsets = [offset for offset, break_type in breaks.items() if break_type != Break.WEAK]
    offsets = [0]
    for start, end in pairwise([0, *word_offsets, len(text)]):
        if count_columns(text[start:end].lstrip()) > max_columns:
            offsets += [offset for offset in range(start + 1, end) if offset in breaks]
        offsets.append(end)
    return offsets


def _fill_lines(units: Sequence[str], widths: Sequence[int], max_columns: int) -> list[str]:
    """Fill lines greedily with `units`, whose `widths` include their leading spaces."""
    lines: list[str] = []
    columns = 0
    for unit, width in zip(units, widths):
        if lines and columns + width <= max_columns:
            lines[-1] += unit
            columns += width
        else:
            lines.append(unit.lstrip())
            columns = width - unit.startswith(" ")
    return lines
