"""The raw measurements of a benchmark run."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self


@dataclass(kw_only=True)
class BenchmarkStats:
    """Measurements of one or more worker processes. All times are in seconds."""

    audio_seconds: float = 0.0
    cpu_seconds: float = 0.0  # used by the load generator
    elapsed_seconds: float = 0.0
    # From sending a frame to receiving the text delta that it completes.
    delta_latencies: list[float] = field(default_factory=list)
    # From an upload to its response, or from the end of a turn to its final transcript.
    final_latencies: list[float] = field(default_factory=list)
    # From the scheduled send time of a frame to the actual one.
    send_delays: list[float] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)  # by reason
    # Counts of (reference, transcript).
    transcript_pairs: Counter[tuple[str, str]] = field(default_factory=Counter)

    def merge(self, other: Self) -> None:
        """Add the measurements of `other`, a worker that ran at the same time."""
        self.audio_seconds += other.audio_seconds
        self.cpu_seconds += other.cpu_seconds
        self.elapsed_seconds = max(self.elapsed_seconds, other.elapsed_seconds)
        self.delta_latencies += other.delta_latencies
        self.final_latencies += other.final_latencies
        self.send_delays += other.send_delays
        self.failures += other.failures
        self.transcript_pairs += other.transcript_pairs
