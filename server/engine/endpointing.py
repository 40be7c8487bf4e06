"""Finds the start and end of each turn in a stream of speech probabilities."""

from models.auxiliary.silero import VAD_WINDOW_SAMPLES
from models.types import SAMPLE_RATE
from server.ipc.messages import TurnDetectionConfig

HYSTERESIS_FACTOR = 0.7  # silence starts only below this fraction of the threshold
# Quiet speech may stay below the threshold for its first words. A turn therefore starts with the
# windows before it that exceed ONSET_FACTOR of the threshold, unless a longer gap separates them.
ONSET_FACTOR = 0.3
MAX_ONSET_GAP_SAMPLES = SAMPLE_RATE // 2
MAX_ONSET_SAMPLES = 2 * SAMPLE_RATE
NO_ONSET = -MAX_ONSET_GAP_SAMPLES  # a position too early to join any window
# After LONG_TURN_SAMPLES (30 s), 96 ms of silence ends a turn. At MAX_TURN_SAMPLES (120 s) it ends
# unconditionally.
LONG_TURN_SAMPLES = 30 * SAMPLE_RATE
LONG_TURN_SILENCE_SAMPLES = 3 * VAD_WINDOW_SAMPLES
MAX_TURN_SAMPLES = 120 * SAMPLE_RATE


class TurnDetector:
    """A two-state machine over VAD windows. `position` is the end of the last one, in samples."""

    def __init__(self, config: TurnDetectionConfig, position: int, is_speaking: bool) -> None:
        self.position = position
        self.is_speaking = is_speaking
        self._turn_samples = 0
        self._silence_samples = 0
        self._onset_start = self._onset_end = NO_ONSET  # the ends of its first and last windows
        self.configure(config)

    def configure(self, config: TurnDetectionConfig) -> None:
        self.prefix_padding_samples = config.prefix_padding_ms * SAMPLE_RATE // 1000
        self._threshold = config.threshold
        self._min_silence_samples = max(
            VAD_WINDOW_SAMPLES, config.silence_duration_ms * SAMPLE_RATE // 1000
        )

    def reset(self) -> None:
        self.is_speaking = False
        self._turn_samples = self._silence_samples = 0
        self._onset_end = NO_ONSET

    def process_probabilities(self, probabilities: list[float]) -> list[int]:
        """Consume the next windows, and return each position at which speech started or stopped."""
        sample_count, threshold = len(probabilities) * VAD_WINDOW_SAMPLES, self._threshold
        # Most calls are all speech or all silence, and need no loop over the windows.
        if (
            self.is_speaking
            and min(probabilities) >= threshold
            and self._turn_samples < LONG_TURN_SAMPLES
        ):
            self._turn_samples += sample_count
            self._silence_samples = 0
        elif self.is_speaking or max(probabilities) >= threshold * ONSET_FACTOR:
            return [self._get_boundary() for value in probabilities if self._process_window(value)]
        self.position += sample_count
        return []

    def _get_boundary(self) -> int:
        """Return `position`, or the start of an onset that the prefix padding would not cover."""
        if self.is_speaking and self.position - self._onset_start > self.prefix_padding_samples:
            return max(self._onset_start, self.position - MAX_ONSET_SAMPLES)
        return self.position

    def _extend_onset(self) -> None:
        if self.position - self._onset_end > MAX_ONSET_GAP_SAMPLES:
            self._onset_start = self.position
        self._onset_end = self.position

    def _process_window(self, probability: float) -> bool:
        """Return True if `is_speaking` changed."""
        self.position += VAD_WINDOW_SAMPLES
        if not self.is_speaking:
            if probability >= self._threshold * ONSET_FACTOR:
                self._extend_onset()
            self.is_speaking = probability >= self._threshold
            return self.is_speaking
        self._turn_samples += VAD_WINDOW_SAMPLES
        if probability >= self._threshold:
            self._silence_samples = 0
        elif self._silence_samples or probability < self._threshold * HYSTERESIS_FACTOR:
            self._silence_samples += VAD_WINDOW_SAMPLES
        required_silence = self._min_silence_samples
        if self._turn_samples >= LONG_TURN_SAMPLES:
            required_silence = min(required_silence, LONG_TURN_SILENCE_SAMPLES)
        if self._silence_samples >= required_silence or self._turn_samples >= MAX_TURN_SAMPLES:
            self.reset()
        return not self.is_speaking
