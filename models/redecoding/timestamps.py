"""Speech segments from the VAD's output, and word times that lie inside them.

`speech_times` is the sorted start time, in seconds, of each VAD window that contains speech.
"""

from typing import NamedTuple

import numpy as np

from models.auxiliary.silero import VAD_WINDOW_SAMPLES
from models.auxiliary.vad import MIN_SPEECH_WINDOWS
from models.types import SAMPLE_RATE, Word

VAD_WINDOW_SECONDS = VAD_WINDOW_SAMPLES / SAMPLE_RATE
VAD_ONSET_DELAY_SECONDS = 2 * VAD_WINDOW_SECONDS  # the VAD detects speech up to this late
MIN_SEGMENT_GAP_SECONDS = 0.35
MIN_PAUSE_SECONDS = 0.2  # a shorter gap in the speech may be inside a word
# Whisper's alignment adds a pause, and any sound in it, to the next word. A word is therefore
# located by its end, which may be this late.
MAX_WORD_END_ERROR_SECONDS = 0.2
MIN_UNDETECTED_WORDS = 3  # so many words in one pause are speech that the VAD missed


class Segments(NamedTuple):
    """Runs of speech between pauses. Both arrays are [segments], in seconds."""

    starts: np.ndarray
    ends: np.ndarray

    def get_pause_midpoints(self) -> np.ndarray:
        return (self.ends[:-1] + self.starts[1:]) / 2


def find_segments(speech_times: np.ndarray, min_gap_seconds: float = MIN_PAUSE_SECONDS) -> Segments:
    """Split nonempty `speech_times` at its gaps. A segment that is too short for a word is omitted,
    unless all are."""
    bounds = np.flatnonzero(np.diff(speech_times) > min_gap_seconds) + 1
    first_indices, stop_indices = np.append(0, bounds), np.append(bounds, len(speech_times))
    window_counts = stop_indices - first_indices
    is_kept = window_counts >= min(MIN_SPEECH_WINDOWS, window_counts.max())
    return Segments(
        starts=speech_times[first_indices[is_kept]],
        ends=speech_times[stop_indices[is_kept] - 1] + VAD_WINDOW_SECONDS,
    )


def find_segment_boundaries(speech_times: np.ndarray, duration_seconds: float) -> list[float]:
    """Return 0, the middle of each pause that separates two segments, and `duration_seconds`."""
    midpoints = find_segments(speech_times, MIN_SEGMENT_GAP_SECONDS).get_pause_midpoints()
    return [0.0, *midpoints.tolist(), duration_seconds]


def get_word_times(words: list[Word]) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and the ends of `words`."""
    return np.array([word.start for word in words]), np.array([word.end for word in words])


def trim_words_to_speech(words: list[Word], speech_times: np.ndarray) -> None:
    """Remove leading and trailing silence from words that have the times of their segment."""
    start_indices = speech_times.searchsorted([word.start - VAD_WINDOW_SECONDS for word in words])
    stop_indices = speech_times.searchsorted([word.end for word in words])
    times = speech_times.tolist()
    for word, start_index, stop_index in zip(words, start_indices.tolist(), stop_indices.tolist()):
        if start_index < stop_index:
            word.start = max(word.start, times[start_index] - VAD_ONSET_DELAY_SECONDS)
            word.end = min(word.end, times[stop_index - 1] + VAD_WINDOW_SECONDS)


def clamp_words_to_segments(words: list[Word], segments: Segments) -> None:
    """Move the times of each aligned word into one segment, and keep the start times in order.

    A number may span one segment per digit, because it is one word however it was spoken.
    """
    starts, ends = get_word_times(words)
    anchors = np.maximum(ends - MAX_WORD_END_ERROR_SECONDS, (starts + ends) / 2)
    midpoints = segments.get_pause_midpoints()
    last_indices = np.maximum.accumulate(midpoints.searchsorted(anchors))
    first_indices = np.minimum(midpoints.searchsorted(starts), last_indices)
    for index in np.flatnonzero(first_indices < last_indices).tolist():
        pause_count = max(0, count_digits(words[index].text) - 1)
        first_indices[index] = max(first_indices[index], last_indices[index] - pause_count)
    min_times = segments.starts[first_indices] - VAD_ONSET_DELAY_SECONDS
    max_times = segments.ends[last_indices]
    is_kept = _find_undetected_words(starts, ends, segments)
    new_starts = np.maximum.accumulate(np.where(is_kept, starts, starts.clip(min_times, max_times)))
    new_ends = np.maximum(np.where(is_kept, ends, np.minimum(ends, max_times)), new_starts)
    for index in np.flatnonzero((new_starts != starts) | (new_ends != ends)).tolist():
        words[index].start, words[index].end = float(new_starts[index]), float(new_ends[index])


def count_digits(text: str) -> int:
    return sum(map(str.isdigit, text))


def _find_undetected_words(starts: np.ndarray, ends: np.ndarray, segments: Segments) -> np.ndarray:
    """Return a mask of the words in the pauses that contain at least `MIN_UNDETECTED_WORDS`."""
    pause_indices = segments.starts.searchsorted(ends)
    is_in_pause = (segments.ends.searchsorted(starts) == pause_indices) & (starts < ends)
    word_counts = np.bincount(pause_indices, weights=is_in_pause)
    return is_in_pause & (word_counts[pause_indices] >= MIN_UNDETECTED_WORDS)
