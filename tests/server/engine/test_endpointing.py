import numpy as np
import pytest

from models.auxiliary.silero import VAD_WINDOW_SAMPLES
from models.types import SAMPLE_RATE
from server.engine.endpointing import TurnDetector
from server.ipc.messages import TurnDetectionConfig


def find_turn_boundaries(*segments):
    """Return boundaries in seconds, for `segments` of (speech probability, seconds)."""
    detector = TurnDetector(TurnDetectionConfig(), position=0, is_speaking=False)
    probabilities = np.concatenate(
        [[value] * int(seconds * SAMPLE_RATE / VAD_WINDOW_SAMPLES) for value, seconds in segments]
    )
    positions = detector.process_probabilities(probabilities.tolist())
    return [position / SAMPLE_RATE for position in positions]


def test_turn_detector_ignores_short_pause_and_probabilities_within_hysteresis():
    boundaries = find_turn_boundaries((0.1, 1), (0.9, 1), (0.1, 0.4), (0.9, 1), (0.4, 2), (0.1, 1))
    assert boundaries == pytest.approx([1.0, 5.9], abs=0.1)


@pytest.mark.parametrize(
    ("segments", "expected_boundaries"),
    [
        ([(0.4, 3), (0, 1)], []),
        ([(0, 1), (0.2, 0.5), (0, 0.3), (0.3, 0.4), (0.9, 1)], [1.0]),
        ([(0.3, 1), (0, 1), (0.9, 1)], [2.0]),
        ([(0.3, 5), (0.9, 1)], [3.0]),
    ],
    ids=["no_speech", "quiet_onset", "earlier_noise", "continuous_noise"],
)
def test_turn_detector_starts_turn_at_onset_below_threshold(segments, expected_boundaries):
    assert find_turn_boundaries(*segments) == pytest.approx(expected_boundaries, abs=0.1)


def test_turn_detector_ends_long_turn_at_short_pause():
    assert find_turn_boundaries((0.9, 35), (0.1, 0.15), (0.9, 1))[1] == pytest.approx(35.1, abs=0.1)


def test_turn_detector_ends_turn_at_max_duration():
    assert find_turn_boundaries((0.9, 125))[1] == pytest.approx(120, abs=0.1)
