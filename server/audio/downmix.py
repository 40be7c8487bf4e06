"""Downmixing of channels and tracks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from models.types import SAMPLE_RATE
from server.audio.blocks import resize_blocks

TRACK_BLOCK_SAMPLES = 2 * SAMPLE_RATE
COVARIANCE_DECAY = 0.5  # per block
INVERTED_POLARITY_CORRELATION = -0.25  # with the loudest channel; a channel below it is inverted


def downmix_channels(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the channel mean of each block: [samples, channels] -> [samples].

    A channel with inverted polarity is negated first, because it would cancel the others.
    """
    covariance = np.zeros((1, 1))
    for block in blocks:
        channel_count = block.shape[1]
        if channel_count == 1:
            yield block[:, 0]
            continue
        centered = block.T.copy()  # NumPy is slow along a short last axis
        centered -= centered.mean(1, keepdims=True)
        history = COVARIANCE_DECAY * covariance if len(covariance) == channel_count else 0
        covariance = np.vecdot(centered[:, None], centered) + history
        yield block @ _compute_channel_weights(covariance)


def _compute_channel_weights(covariance: np.ndarray) -> np.ndarray:
    """Return each channel's signed weight in the mean: [channels, channels] -> [channels]."""
    energy = covariance.diagonal()
    threshold = INVERTED_POLARITY_CORRELATION * np.sqrt(energy) * np.sqrt(energy.max())
    is_inverted = covariance[energy.argmax()] < threshold
    return (np.where(is_inverted, -1, 1) / len(energy)).astype(np.float32)


def stack_tracks(tracks: list[Iterator[np.ndarray]]) -> Iterator[np.ndarray]:
    """Return blocks of [samples, channels] for `tracks`, which each yield such blocks.

    A single track keeps its channels. Each of several tracks is mixed into one channel.
    """
    if len(tracks) == 1:
        return tracks[0]
    mono_tracks = [resize_blocks(downmix_channels(track), TRACK_BLOCK_SAMPLES) for track in tracks]
    empty_block = np.empty(0, np.float32)
    return map(_stack_padded, itertools.zip_longest(*mono_tracks, fillvalue=empty_block))


def downmix_groups(blocks: Iterable[np.ndarray], groups: list[list[int]]) -> Iterator[np.ndarray]:
    """Return the mix of each group of channel indices: [samples, channels] -> [samples, groups]."""
    mixes = [
        downmix_channels(map(partial(np.take, indices=group, axis=1), group_blocks))
        for group, group_blocks in zip(groups, itertools.tee(blocks, len(groups)))
    ]
    return map(_stack_padded, zip(*mixes))


def conform_channels(blocks: Iterable[np.ndarray], channel_count: int) -> Iterator[np.ndarray]:
    """Yield [samples, channel_count]. A block with another layout is mixed into channel 0."""
    for block_channel_count, run in itertools.groupby(blocks, lambda block: block.shape[1]):
        if block_channel_count == channel_count:
            yield from run
        else:
            for samples in downmix_channels(run):
                yield np.pad(samples[:, None], [(0, 0), (0, channel_count - 1)])


def _stack_padded(channels: Sequence[np.ndarray]) -> np.ndarray:
    """Return [samples, channels], with the shorter of `channels` zero-padded at the end."""
    sample_count = max(map(len, channels))
    return np.stack([np.pad(samples, (0, sample_count - len(samples))) for samples in channels], 1)
