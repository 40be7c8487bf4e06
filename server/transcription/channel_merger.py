"""Merges the transcripts of a file's channels into one conversation, utterance by utterance."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean

from msgspec.structs import replace

from models.text.words import normalize_text, offset_and_respace_words
from models.types import Transcript, Word, join_words
from server.transcription.text_breaks import Break, find_breaks

MIN_PAUSE_SECONDS = 1.5  # ends an utterance inside a sentence
MIN_PERIOD_PAUSE_SECONDS = 0.5  # after a period that may be an abbreviation's
MAX_UTTERANCE_SECONDS = 60.0  # beyond it, a chunk boundary ends an utterance
MAX_DUPLICATE_DELAY_SECONDS = 1.0
MIN_DUPLICATE_WORDS = 4  # two speakers do say the same short phrase at once
MIN_DUPLICATE_FRACTION = 0.7  # of an utterance's words


@dataclass
class _Utterance:
    parts: list[Transcript]  # one for each chunk that it spans

    @property
    def channel(self) -> int | None:
        return self.parts[0].channel

    @property
    def start(self) -> float:
        return self.parts[0].words[0].start

    @property
    def end(self) -> float:
        return self.parts[-1].words[-1].end

    @property
    def words(self) -> list[Word]:
        return [word for part in self.parts for word in part.words]

    @property
    def mean_logprob(self) -> float:
        return fmean(token.logprob for word in self.words for token in word.tokens)


class ChannelMerger:
    """Orders the utterances of all channels by their start, and never interrupts one.

    With `drop_duplicates`, an utterance that two channels have at the same time is kept once.
    """

    def __init__(self, *, drop_duplicates: bool) -> None:
        self._drop_duplicates = drop_duplicates
        self._pending: dict[int | None, deque[_Utterance]] = defaultdict(deque)  # by channel
        self._recent: list[_Utterance] = []  # those released that a pending one may duplicate

    def add(self, transcript: Transcript) -> None:
        """Add the next chunk of `transcript.channel`, with times from the start of the file."""
        utterances = self._pending[transcript.channel]
        parts = _split_transcript(transcript)
        if parts and utterances and _is_continuation(utterances[-1], parts[0]):
            utterances[-1].parts.append(parts.pop(0))
        utterances.extend(_Utterance([part]) for part in parts)

    def release(self, complete_seconds: float = math.inf) -> Iterator[Transcript]:
        """Yield the utterances that no chunk starting at or after `complete_seconds` can affect."""
        while queues := [queue for queue in self._pending.values() if queue]:
            queue = min(queues, key=lambda queue: queue[0].start)
            if queue[0].end + MIN_PAUSE_SECONDS > complete_seconds:
                return
            utterance = queue.popleft()
            min_end = utterance.start - MAX_DUPLICATE_DELAY_SECONDS
            self._recent = [recent for recent in self._recent if recent.end >= min_end]
            if not (self._drop_duplicates and self._is_duplicate(utterance)):
                self._recent.append(utterance)
                yield from utterance.parts

    def _is_duplicate(self, utterance: _Utterance) -> bool:
        """Return whether another channel has released the same words, or has a better version."""
        max_start = utterance.end + MAX_DUPLICATE_DELAY_SECONDS
        better_versions = [
            other
            for queue in self._pending.values()
            for other in queue
            if other.start <= max_start and other.mean_logprob > utterance.mean_logprob
        ]
        others = [*self._recent, *better_versions]
        match_count = _count_simultaneous_words(
            utterance.words,
            (
                word
                for other in others
                if other.channel != utterance.channel
                for word in other.words
            ),
        )
        return match_count >= max(
            MIN_DUPLICATE_WORDS, MIN_DUPLICATE_FRACTION * len(utterance.words)
        )


def _split_transcript(transcript: Transcript) -> list[Transcript]:
    words = transcript.words
    indices = [0, *_find_utterance_starts(words, transcript.languages), len(words)]
    return [
        replace(transcript, words=words[start:end]) for start, end in pairwise(indices) if words
    ]


def _find_utterance_starts(words: list[Word], languages: Sequence[str]) -> list[int]:
    """Return the index of each word that follows the end of a sentence, or a pause."""
    breaks = find_breaks(join_words(words), languages)
    text_offsets = list(accumulate(len(word.text) for word in words))
    return [
        index + 1
        for index, (word, next_word) in enumerate(pairwise(words))
        if breaks.get(text_offsets[index]) is Break.SENTENCE
        or next_word.start - word.end >= _get_min_pause_seconds(word)
    ]


def _get_min_pause_seconds(word: Word) -> float:
    return MIN_PERIOD_PAUSE_SECONDS if word.text.endswith(".") else MIN_PAUSE_SECONDS


def _is_continuation(utterance: _Utterance, part: Transcript) -> bool:
    """Return whether `part`, which starts a chunk, continues the last sentence of `utterance`."""
    last_word = utterance.parts[-1].words[-1]
    words = [last_word, *offset_and_respace_words(last_word.text, part.words[:1])]
    is_too_long = part.words[-1].end - utterance.start > MAX_UTTERANCE_SECONDS
    return not (is_too_long or _find_utterance_starts(words, part.languages))


def _count_simultaneous_words(words: list[Word], other_words: Iterable[Word]) -> int:
    """Return how many of `words` are also in `other_words`, at about the same time."""
    other_starts = defaultdict(list)
    for word in other_words:
        other_starts[normalize_text(word.text)].append(word.start)
    return sum(
        any(
            abs(start - word.start) <= MAX_DUPLICATE_DELAY_SECONDS
            for start in other_starts[normalize_text(word.text)]
        )
        for word in words
    )
