import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.audio.split_points import find_part_boundaries, find_split_point, get_window_length
from models.types import MAX_WINDOW_SAMPLES, SAMPLE_RATE
from tests.support.data import make_synthetic_audio

HALF_PAUSE_SAMPLES = 4000


def make_audio_with_pause(sample_count, pause_center):
    """Return audio with one 500 ms pause, and a 25 ms gap of digital silence every 7000 samples."""
    samples = np.resize(make_synthetic_audio(3 * SAMPLE_RATE), sample_count)
    samples[pause_center - HALF_PAUSE_SAMPLES : pause_center + HALF_PAUSE_SAMPLES] //= 300
    for gap_start in range(0, sample_count, 7000):
        samples[gap_start : gap_start + 400] = 0
    return samples


@given(st.integers(16 * SAMPLE_RATE, 29 * SAMPLE_RATE))
def test_find_split_point_prefers_long_pause_to_short_gaps(pause_center):
    samples = make_audio_with_pause(MAX_WINDOW_SAMPLES + 1, pause_center)
    assert abs(find_split_point(samples) - pause_center) < HALF_PAUSE_SAMPLES


def test_find_split_point_splits_silence_near_window_end():
    assert find_split_point(np.zeros(MAX_WINDOW_SAMPLES + 1, np.int16)) > 29 * SAMPLE_RATE


@pytest.mark.parametrize("sample_count", [0, 1, MAX_WINDOW_SAMPLES])
def test_get_window_length_returns_all_samples_that_fit(sample_count):
    assert get_window_length(np.zeros(sample_count, np.int16)) == sample_count


def test_get_window_length_ends_at_pause_when_samples_exceed_max_samples():
    max_samples, pause_center = 10 * SAMPLE_RATE, 7 * SAMPLE_RATE
    samples = make_audio_with_pause(max_samples + 1, pause_center)
    assert abs(get_window_length(samples, max_samples) - pause_center) < HALF_PAUSE_SAMPLES


@given(st.integers(4 * SAMPLE_RATE, MAX_WINDOW_SAMPLES), st.integers(2, 3))
def test_find_part_boundaries_gives_parts_of_similar_length(sample_count, part_count):
    samples = make_audio_with_pause(sample_count, pause_center=sample_count // part_count)
    boundaries = find_part_boundaries(samples, part_count)
    assert abs(boundaries[1] - sample_count // part_count) < HALF_PAUSE_SAMPLES
    assert (boundaries[0], boundaries[-1], len(boundaries)) == (0, sample_count, part_count + 1)
    assert np.diff(boundaries).max() < 1.6 * sample_count / part_count
