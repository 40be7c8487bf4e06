"""Finds the stretches of a window that may be in another language, without running a model.

A stretch is the audio between two pauses. It is the unit that has one language.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from models.redecoding.interface import LANGUAGE_SLICE_SECONDS, Hypothesis, SliceProbabilities
from models.redecoding.timestamps import VAD_WINDOW_SECONDS
from models.text.language_identifier import TextLanguageIdentifier
from models.types import Transcript, Word, join_words

MAX_STRETCHES = 8  # per window
MIN_PAUSE_SECONDS = 0.15
MIN_STRETCH_SECONDS = 1.5  # of speech; detection is noisy on less
CERTAIN_PROBABILITY = 0.8
CERTAIN_SHORT_PROBABILITY = 0.95  # for less than `MIN_STRETCH_SECONDS` of speech

MIN_WINDOW_PROBABILITY = 0.7  # a window in one language seldom scores less
SINGLE_LANGUAGE_PROBABILITY = 0.97  # a window in two languages seldom scores more
MIN_SLICE_SPEECH_SECONDS = 0.75  # a slice without speech is detected as English
MAX_OTHER_LANGUAGE_PROBABILITY = 0.7  # of a slice
MIN_STRETCH_PROBABILITY = 0.3  # of the window's language, averaged over the stretch's slices
MIN_TOKENS_PER_SECOND = 2.0  # of speech; a complete transcript has about 5
# Speech in an unsupported language gives text that looks like a supported one, with a low score.
MIN_MEAN_LOGPROB = -0.3


class Stretch(NamedTuple):
    start: float  # in seconds, at the middle of a pause or at an end of the window
    end: float
    speech_times: np.ndarray

    @property
    def speech_seconds(self) -> float:
        return len(self.speech_times) * VAD_WINDOW_SECONDS


def is_detection_certain(probability: float, speech_seconds: float) -> bool:
    is_short = speech_seconds < MIN_STRETCH_SECONDS
    return probability >= (CERTAIN_SHORT_PROBABILITY if is_short else CERTAIN_PROBABILITY)


def get_logprobs(words: Sequence[Word]) -> list[float]:
    return [token.logprob for word in words for token in word.tokens]


def has_low_score(logprobs: Sequence[float]) -> bool:
    return not logprobs or sum(logprobs) < MIN_MEAN_LOGPROB * len(logprobs)


def split_stretches(speech_times: np.ndarray, duration_seconds: float) -> list[Stretch]:
    """Split a window at its longest pauses, within `MAX_STRETCHES` and `MIN_STRETCH_SECONDS`."""
    gaps = np.diff(speech_times, prepend=speech_times[:1])
    pause_indices = np.flatnonzero(gaps > MIN_PAUSE_SECONDS + VAD_WINDOW_SECONDS)
    indices = [0, len(speech_times)]
    for index in pause_indices[np.argsort(-gaps[pause_indices], kind="stable")].tolist():
        position = bisect_left(indices, index)
        window_count = min(index - indices[position - 1], indices[position] - index)
        if (
            window_count * VAD_WINDOW_SECONDS >= MIN_STRETCH_SECONDS
            and len(indices) <= MAX_STRETCHES
        ):
            indices.insert(position, index)
    times = [0.0, *(float(speech_times[i] - gaps[i] / 2) for i in indices[1:-1]), duration_seconds]
    return [
        Stretch(start, end, speech_times[start_index:stop_index])
        for (start, end), (start_index, stop_index) in zip(pairwise(times), pairwise(indices))
    ]


def flag_stretches(
    hypothesis: Hypothesis, stretches: Sequence[Stretch], identifier: TextLanguageIdentifier | None
) -> list[bool]:
    """Return whether each of `stretches` may be in another language than `hypothesis`."""
    detection, transcript = hypothesis.detection, hypothesis.transcript
    if (
        not detection
        or detection.probability < MIN_WINDOW_PROBABILITY
        or transcript.other_languages
    ):
        return [True] * len(stretches)
    language, probability = detection
    if slices := hypothesis.slice_probabilities:
        return [_has_other_audio(stretch, slices, probability) for stretch in stretches]
    return [
        identifier is not None and _has_other_text(stretch, words, language, identifier)
        for stretch, words in zip(stretches, _split_words(transcript, stretches))
    ]


def _has_other_audio(
    stretch: Stretch, slices: SliceProbabilities, window_probability: float
) -> bool:
    slice_indices = (stretch.speech_times / LANGUAGE_SLICE_SECONDS).astype(int)
    seconds = np.bincount(slice_indices, minlength=len(slices.other)) * VAD_WINDOW_SECONDS
    if (slices.other[seconds >= MIN_SLICE_SPEECH_SECONDS] > MAX_OTHER_LANGUAGE_PROBABILITY).any():
        return True
    return (
        window_probability < SINGLE_LANGUAGE_PROBABILITY
        and slices.same[slice_indices].mean() < MIN_STRETCH_PROBABILITY
    )


def _has_other_text(
    stretch: Stretch, words: list[Word], language: str, identifier: TextLanguageIdentifier
) -> bool:
    """Whether `words` are too few for `stretch`, score low, or are not in `language`."""
    logprobs = get_logprobs(words)
    if len(logprobs) < MIN_TOKENS_PER_SECOND * stretch.speech_seconds or has_low_score(logprobs):
        return True
    detection = identifier.identify_language(join_words(words))
    return detection is not None and detection.language != language


def _split_words(transcript: Transcript, stretches: Sequence[Stretch]) -> list[list[Word]]:
    """Return the words of each stretch. Words without times are assumed to be evenly paced."""
    words = transcript.words
    if transcript.has_word_timestamps:
        stop_indices = [bisect_left(words, s.end, key=lambda word: word.start) for s in stretches]
    else:
        seconds = list(accumulate(stretch.speech_seconds for stretch in stretches))
        stop_indices = [round(len(words) * elapsed / seconds[-1]) for elapsed in seconds]
    return [words[start:stop] for start, stop in pairwise([0, *stop_indices])]
