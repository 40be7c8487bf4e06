"""Checks for two kinds of hallucination: repetition that was not spoken, and a repeated prompt."""

import re
from difflib import SequenceMatcher

import numpy as np

from models.text.words import normalize_text
from models.types import Word, join_words

MIN_LOOP_COPIES = 4
MIN_LOOP_TOKENS = 20
MIN_TRIMMED_COPIES = 3
MIN_CONFIRMED_COPIES_RATIO = 2 / 3
MIN_COPY_DURATION_RATIO = 0.5  # of the median over a word's copies
PROMPT_MATCH_CHARACTERS = 24
PROMPT_MATCH_STRIDE_CHARACTERS = 4
MIN_SIMILARITY_RATIO = 0.6
_REPETITION = re.compile(rf"(.+?)\1{{{MIN_LOOP_COPIES - 1},}}")


def has_repetition_loop(tokens: list[int]) -> bool:
    """Whether consecutive copies of a sequence reach `MIN_LOOP_COPIES` and `MIN_LOOP_TOKENS`.

    Speakers also repeat themselves, so this justifies another pass but not removing text.
    """
    repeated_trigram_count = len(tokens) - 2 - len(set(zip(tokens, tokens[1:], tokens[2:])))
    if repeated_trigram_count < MIN_LOOP_TOKENS - MIN_LOOP_TOKENS // MIN_LOOP_COPIES - 2:
        return False  # the shortest loop has more, and this saves the search for most windows
    array = np.array(tokens)
    for period in range(1, len(tokens) // MIN_LOOP_COPIES + 1):
        min_matches = max(MIN_LOOP_TOKENS, MIN_LOOP_COPIES * period) - period
        matches = array[period:] == array[:-period]
        if b"\1" * min_matches in matches.tobytes():  # a fast search for a run of True
            return True
    return False


def trim_trailing_loop(tokens: list[int]) -> list[int]:
    """Keep one copy of a sequence that ends `tokens` in at least `MIN_TRIMMED_COPIES` copies."""
    trimmed_length = len(tokens)
    for period in range(1, len(tokens) // MIN_TRIMMED_COPIES + 1):
        length = len(tokens)
        while length > period and tokens[length - 1] == tokens[length - 1 - period]:
            length -= 1
        if len(tokens) - length >= (MIN_TRIMMED_COPIES - 1) * period:
            trimmed_length = min(trimmed_length, length)
    return tokens[:trimmed_length]


def is_repetition_confirmed(text: str, other_text: str) -> bool:
    """Whether `other_text`, from other passes, has most copies of the longest repetition in `text`.

    A decoder's loop depends on its own output, so other passes over the audio do not reproduce it.
    """
    text, other_text = normalize_text(text), normalize_text(other_text)
    match = max(_REPETITION.finditer(text), key=lambda match: len(match[0]), default=None)
    if match is None:
        return False
    missing_copies = text.count(match[1]) - other_text.count(match[1])
    return missing_copies <= (1 - MIN_CONFIRMED_COPIES_RATIO) * len(match[0]) / len(match[1])


def trim_unspoken_copies(words: list[Word], speech_times: np.ndarray) -> None:
    """Remove the trailing copies of a repeated word for which too little speech remains.

    A model that miscounts real repetition emits the surplus copies at the end of the audio.
    """
    last_text = normalize_text(words[-1].text)
    if not last_text or join_words(words).casefold().count(last_text) <= MIN_LOOP_COPIES:
        return
    is_copy = np.array([normalize_text(word.text) == last_text for word in words])
    if b"\1" * MIN_LOOP_COPIES not in is_copy.tobytes():
        return
    window_counts = np.diff(speech_times.searchsorted([*(word.start for word in words), np.inf]))
    is_unspoken = window_counts < MIN_COPY_DURATION_RATIO * np.median(window_counts[is_copy])
    del words[np.flatnonzero(~(is_copy & is_unspoken))[-1] + 1 :]


def may_repeat_prompt(text: str, prompt: str) -> bool:
    """Whether `prompt` contains a long substring of `text`, or all of a short or empty `text`."""
    text, prompt = normalize_text(text), normalize_text(prompt)
    last_start = max(0, len(text) - PROMPT_MATCH_CHARACTERS)
    return any(
        text[start : start + PROMPT_MATCH_CHARACTERS] in prompt
        for start in range(0, last_start + 1, PROMPT_MATCH_STRIDE_CHARACTERS)
    )


def is_similar_text(first: str, second: str) -> bool:
    """Whether the normalised texts have at least `MIN_SIMILARITY_RATIO` in common."""
    matcher = SequenceMatcher(None, normalize_text(first), normalize_text(second), autojunk=False)
    return matcher.ratio() >= MIN_SIMILARITY_RATIO
