from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.redecoding.timestamps import (
    VAD_ONSET_DELAY_SECONDS,
    VAD_WINDOW_SECONDS,
    Segments,
    clamp_words_to_segments,
    find_segments,
)
from models.types import Word

SEGMENTS = Segments(starts=np.array([1.0, 4.0, 9.0]), ends=np.array([3.0, 4.5, 12.0]))


def test_find_segments_joins_short_gaps_and_omits_isolated_windows():
    window_indices = np.array([10, 11, 12, 15, 16, 75, 200, 201, 202, 203])
    segments = find_segments(window_indices * VAD_WINDOW_SECONDS)
    assert segments.starts / VAD_WINDOW_SECONDS == pytest.approx([10, 200])
    assert segments.ends / VAD_WINDOW_SECONDS == pytest.approx([17, 204])


@given(st.lists(st.floats(0, 14), min_size=2, max_size=3).map(sorted))
def test_clamped_words_are_in_order_and_each_inside_one_segment(times):
    words = [Word(" word", start, end, []) for start, end in pairwise(times)]
    clamp_words_to_segments(words, SEGMENTS)
    assert words[0].start <= words[-1].start
    for word in words:
        assert any(
            start - VAD_ONSET_DELAY_SECONDS <= word.start <= word.end <= end
            for start, end in zip(*SEGMENTS)
        )


def test_several_words_in_one_pause_keep_their_times():
    words = [Word(" word", start, start + 0.5, []) for start in (6.0, 6.5, 7.0)]
    clamp_words_to_segments(words, SEGMENTS)
    assert [(word.start, word.end) for word in words] == [(6, 6.5), (6.5, 7), (7, 7.5)]
