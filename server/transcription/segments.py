"""Groups words into segments that are short enough to be subtitles."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from models.text.words import has_alphanumeric
from models.types import Word, join_words
from server.transcription.text_breaks import Break, count_columns, find_breaks, wrap_lines

MIN_PAUSE_SECONDS = 0.8  # a pause of this length between two words ends a segment
MIN_WEAK_PAUSE_SECONDS = 2.0  # the same after an abbreviation, or inside a word
MAX_SEGMENT_SECONDS = 7.0
MAX_SEGMENT_LINES = 2
MAX_LINE_COLUMNS = 42
# Each type of break scores as much as a pause of this length. None is no break opportunity.
BREAK_SCORE_SECONDS = {
    Break.SENTENCE: 1.0,
    Break.CLAUSE: 0.3,
    Break.WORD: 0.0,
    Break.WEAK: -3.0,
    None: -6.0,
}


def split_segments(words: Sequence[Word], languages: Sequence[str]) -> Iterator[Sequence[Word]]:
    """Split `words` at sentence ends and pauses, and further where a segment exceeds the limits.

    `languages` are the ISO 639 codes of `words`, and select the abbreviations.
    """
    if not words:
        return
    breaks = _find_breaks_before_words(words, languages)
    start = 0
    for end in range(1, len(words) + 1):
        if end == len(words) or _is_segment_boundary(words[end - 1], words[end], breaks[end]):
            yield from _split_to_limits(words[start:end], breaks[start:end], languages)
            start = end


def _find_breaks_before_words(
    words: Sequence[Word], languages: Sequence[str]
) -> list[Break | None]:
    """Return the type of the break before each word, or None where no line may break."""
    breaks = find_breaks(join_words(words), languages)
    starts = accumulate((len(word.text) for word in words), initial=0)
    return [None] + [
        breaks.get(start + len(word.text.rstrip())) for start, word in zip(starts, words[:-1])
    ]


def _is_segment_boundary(word: Word, next_word: Word, break_type: Break | None) -> bool:
    if next_word.start < word.end and next_word.start == word.start:
        return False  # the words share one time span, so a boundary would have no timestamp
    if break_type is None and not has_alphanumeric(next_word.text):
        return False  # punctuation is often emitted long after the speech
    is_weak = break_type in (Break.WEAK, None)
    min_pause_seconds = MIN_WEAK_PAUSE_SECONDS if is_weak else MIN_PAUSE_SECONDS
    return break_type == Break.SENTENCE or next_word.start - word.end >= min_pause_seconds


def _split_to_limits(
    words: Sequence[Word], breaks: Sequence[Break | None], languages: Sequence[str]
) -> Iterator[Sequence[Word]]:
    split_indices = [
        index for index in range(1, len(words)) if words[index].start > words[index - 1].start
    ]
    if not split_indices or _is_within_limits(words, languages):
        yield words
        return
    best_index = max(split_indices, key=lambda index: _score_split(words, index, breaks[index]))
    yield from _split_to_limits(words[:best_index], breaks[:best_index], languages)
    yield from _split_to_limits(words[best_index:], breaks[best_index:], languages)


def _is_within_limits(words: Sequence[Word], languages: Sequence[str]) -> bool:
    if words[-1].end - words[0].start > MAX_SEGMENT_SECONDS:
        return False
    text = join_words(words)
    return (
        count_columns(text) <= MAX_SEGMENT_LINES * MAX_LINE_COLUMNS  # cheaper than wrapping
        and len(wrap_lines(text, languages, MAX_LINE_COLUMNS)) <= MAX_SEGMENT_LINES
    )


def _score_split(words: Sequence[Word], index: int, break_type: Break | None) -> float:
    """Score a split before `words[index]`: higher at a clause end, a pause, or the middle."""
    pause_seconds = words[index].start - words[index - 1].end
    imbalance = abs(index / len(words) - 0.5)
    return BREAK_SCORE_SECONDS[break_type] + pause_seconds - imbalance
