import numpy as np
import pytest
import torch

from models.audio.gain import FULL_SCALE, compute_quiet_gain, convert_to_pcm16, normalize_gain


@pytest.mark.parametrize("make_array", [np.array, torch.tensor])
def test_quiet_gain_is_limited_and_applies_only_below_the_threshold(make_array):
    peaks = make_array([0.0, 0.001, 0.02, 0.04, 1.0])
    assert compute_quiet_gain(peaks).tolist() == pytest.approx([10_000, 300, 15, 1, 1])
    assert compute_quiet_gain(peaks, max_gain=8).tolist() == [8, 8, 8, 1, 1]


@pytest.mark.parametrize(("peak", "expected"), [(0, 0), (0.001, 0.3), (0.5, 0.5), (30_000, 0.3)])
def test_convert_to_pcm16_changes_only_an_abnormal_level(peak, expected):
    pcm = convert_to_pcm16(np.array([peak, -peak], np.float32))
    assert pcm.max() == round(expected * FULL_SCALE)


def test_normalize_gain_amplifies_only_quiet_samples():
    normal = np.array([1000, -1000], np.int16)
    assert normalize_gain(normal) is normal
    assert normalize_gain(normal // 10).tolist() == [9830, -9830]
