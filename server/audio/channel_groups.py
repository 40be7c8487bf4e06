"""Decides from their content which channels of a file are mixed, and which are kept apart."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from models.types import SAMPLE_RATE
from server.audio.blocks import resize_blocks
from server.audio.spectrogram import (
    FRAME_SECONDS,
    Spectrogram,
    measure_copy_gain,
    measure_equal_fraction,
    smooth_frames,
)

BLOCK_SAMPLES = 20 * SAMPLE_RATE
MAX_DUAL_MONO_DIFFERENCE = 0.002  # of the amplitude range
MAX_SHARED_GAIN = 6.0  # a power ratio of 8 dB; a weaker copy is crosstalk
MIN_CENTERED_FRACTION = 0.5  # of a frame's power, as with speech over stereo music
MIN_OWN_SECONDS = 0.15  # in one block, for a channel to have audio of its own
MIN_OWN_FRACTION = 0.7  # of the frames around one; excludes clicks
MASKING_NOISE_RATIO = 0.003  # of another channel's peak power; such noise would degrade a mix
MIN_PANNED_SECONDS = 0.5
MAX_SHARED_PER_SOLO_SECOND = 0.15  # in a call, whose announcements may reach both sides
# With this much evidence, the rest of the file is not examined.
CONCLUSIVE_SHARED_SECONDS = 120.0
CONCLUSIVE_SOLO_SECONDS = 30.0


@dataclass(kw_only=True)
class _PairStatistics:
    """What two channels have in common. Each array has one value for each of them."""

    shared_seconds: float = 0.0  # with the same audio at a similar level
    copied_seconds: float = 0.0  # with the same audio at any level
    # With audio of its own while the other has none.
    solo_seconds: np.ndarray = field(default_factory=lambda: np.zeros(2))
    has_own_audio: np.ndarray = field(default_factory=lambda: np.zeros(2, bool))

    @property
    def is_shared(self) -> bool:
        """Whether the channels are one recording, as opposed to the sides of a call."""
        if self.solo_seconds.min() < MIN_OWN_SECONDS and self.copied_seconds > MIN_PANNED_SECONDS:
            return True  # one panned voice, over a background that differs between the channels
        return self.shared_seconds > MAX_SHARED_PER_SOLO_SECOND * self.solo_seconds.sum()

    def add_block(self, first: Spectrogram, second: Spectrogram) -> None:
        is_centered = measure_equal_fraction(first, second) > MIN_CENTERED_FRACTION
        is_shared = first.is_active & is_centered
        is_own = np.zeros((2, len(is_shared)), bool)
        for index, (channel, source) in enumerate([(first, second), (second, first)]):
            gain = measure_copy_gain(channel, source)
            is_shared |= channel.is_active & (gain > 1 / MAX_SHARED_GAIN) & (gain < MAX_SHARED_GAIN)
            is_own[index] = smooth_frames(channel.is_active & np.isnan(gain)) > MIN_OWN_FRACTION
            self.copied_seconds += (channel.is_active & (gain > 0)).sum() * FRAME_SECONDS
            self.has_own_audio[index] |= _has_masking_noise(channel, source)
        is_own &= ~is_shared
        self.shared_seconds += is_shared.sum() * FRAME_SECONDS
        self.solo_seconds += (is_own & ~is_own[::-1]).sum(1) * FRAME_SECONDS
        self.has_own_audio |= is_own.sum(1) * FRAME_SECONDS >= MIN_OWN_SECONDS


def find_channel_groups(
    blocks: Iterable[np.ndarray], channel_count: int, center_index: int | None
) -> list[list[int]]:
    """Partition the channels of `blocks`, [samples, channel_count], into groups to be mixed.

    There is one group, unless channels of different groups each have audio of their own. The
    channel at `center_index` has a surround mix's dialogue, so it then forms its own group.
    """
    pairs = _measure_pairs(blocks, channel_count)
    labels = list(range(channel_count))
    for (first, second), statistics in pairs.items():
        if statistics.is_shared and center_index not in (first, second):
            labels = [labels[first] if label == labels[second] else label for label in labels]
    if not any(
        labels[first] != labels[second] and _is_distinct(statistics, (first, second), center_index)
        for (first, second), statistics in pairs.items()
    ):
        return [list(range(channel_count))]
    return [
        [index for index in range(channel_count) if labels[index] == label]
        for label in dict.fromkeys(labels)
    ]


def _measure_pairs(
    blocks: Iterable[np.ndarray], channel_count: int
) -> dict[tuple[int, int], _PairStatistics]:
    pairs = {pair: _PairStatistics() for pair in itertools.combinations(range(channel_count), 2)}
    for block in resize_blocks(blocks, BLOCK_SAMPLES):
        _add_block(pairs, block)
        if _is_conclusive(list(pairs.values())):
            break
    return pairs


def _add_block(pairs: dict[tuple[int, int], _PairStatistics], block: np.ndarray) -> None:
    channels = block.T.copy()  # NumPy is slow along a short last axis
    # This common case needs no spectrograms. It counts pauses too, which must not outweigh a call.
    if _is_dual_mono(channels) and not any(pair.solo_seconds.any() for pair in pairs.values()):
        for statistics in pairs.values():
            statistics.shared_seconds += len(block) / SAMPLE_RATE
        return
    spectrograms = [Spectrogram(samples) for samples in channels]
    for (first, second), statistics in pairs.items():
        statistics.add_block(spectrograms[first], spectrograms[second])


def _is_dual_mono(channels: np.ndarray) -> bool:
    """Return whether `channels`, [channels, samples], are all the same and not silent."""
    max_difference = np.abs(channels[1:] - channels[0]).max()
    return bool(max_difference < MAX_DUAL_MONO_DIFFERENCE * np.ptp(channels[0]))


def _is_conclusive(pairs: list[_PairStatistics]) -> bool:
    return all(pair.shared_seconds >= CONCLUSIVE_SHARED_SECONDS for pair in pairs) or any(
        pair.solo_seconds.min() >= CONCLUSIVE_SOLO_SECONDS for pair in pairs
    )


def _is_distinct(
    statistics: _PairStatistics, pair: tuple[int, int], center_index: int | None
) -> bool:
    """Return whether mixing the channels in `pair` could mask speech in one of them."""
    return all(
        has_own_audio or index == center_index
        for index, has_own_audio in zip(pair, statistics.has_own_audio)
    )


def _has_masking_noise(channel: Spectrogram, other: Spectrogram) -> bool:
    threshold = max(MASKING_NOISE_RATIO * other.envelope.max(), 2 * other.noise_power)
    return bool(other.is_active.any() and channel.noise_power > threshold)
