"""Muting of crosstalk and echo, which would otherwise be transcribed a second time."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from server.audio.blocks import resize_blocks
from server.audio.spectrogram import (
    HOP_SAMPLES,
    MAX_DELAY_FRAMES,
    Spectrogram,
    measure_copy_gain,
    smooth_frames,
)

BLOCK_SAMPLES = 1250 * HOP_SAMPLES  # 20 s
CONTEXT_SAMPLES = 4 * MAX_DELAY_FRAMES * HOP_SAMPLES  # on each side of a block
LOWER_INDEX_PREFERENCE = 2.0  # a power ratio; audio that is equal in two channels stays in one
MIN_OWN_FRACTION = 0.4  # of the frames around one, for it to hold the channel's own audio
OWN_SPAN_FRAMES = 25  # kept around such a frame, for weak consonants
COPY_SPAN_FRAMES = 41  # muted around a copy, for the weak audio between its syllables


def mute_crosstalk(blocks: Iterable[np.ndarray], center_index: int | None) -> Iterator[np.ndarray]:
    """Yield `blocks`, [samples, channels], with silence where a channel only copies a louder one.

    The channel at `center_index` is never muted.
    """
    history = None
    resized = itertools.chain(resize_blocks(blocks, BLOCK_SAMPLES), [None])
    for block, next_block in itertools.pairwise(resized):
        assert block is not None
        history = block[:0] if history is None else history
        lookahead = block[:0] if next_block is None else next_block[:CONTEXT_SAMPLES]
        is_muted = _find_muted_frames(np.concatenate([history, block, lookahead]))
        if center_index is not None:
            is_muted[:, center_index] = False
        is_muted = is_muted.repeat(HOP_SAMPLES, 0)[len(history) :][: len(block)]
        yield np.where(is_muted, np.float32(0), block)
        history = block[-CONTEXT_SAMPLES:]


def _find_muted_frames(audio: np.ndarray) -> np.ndarray:
    """Return the frames to mute: [samples, channels] -> [frames, channels]."""
    spectrograms = [Spectrogram(samples) for samples in audio.T]
    is_muted = []
    for index, spectrogram in enumerate(spectrograms):
        is_copy = _find_weaker_copies(spectrograms, index)
        is_own = smooth_frames(spectrogram.is_active & ~is_copy) > MIN_OWN_FRACTION
        is_near_copy = smooth_frames(is_copy, COPY_SPAN_FRAMES) > 0
        is_muted.append(is_near_copy & (smooth_frames(is_own, OWN_SPAN_FRAMES) == 0))
    return np.stack(is_muted, 1)


def _find_weaker_copies(spectrograms: list[Spectrogram], index: int) -> np.ndarray:
    """Return the frames in which channel `index` is a copy of a louder channel: [frames]."""
    is_copy = np.zeros_like(spectrograms[index].is_active)
    for source_index, source in enumerate(spectrograms):
        if source_index != index:
            max_gain = LOWER_INDEX_PREFERENCE ** np.sign(index - source_index)
            is_copy |= measure_copy_gain(spectrograms[index], source) < max_gain
    return is_copy
