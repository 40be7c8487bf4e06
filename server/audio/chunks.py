"""Splitting of decoded audio at pauses, into chunks that fit a model's window."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from models.audio.gain import convert_to_pcm16
from models.audio.split_points import get_window_length
from models.types import MAX_WINDOW_SAMPLES


class AudioChunk(NamedTuple):
    """Up to MAX_WINDOW_SAMPLES of one channel. Positions count samples from the file's start."""

    pcm: bytes  # 16 kHz mono 16-bit
    channel: int | None  # None for the mix of all channels
    start_position: int
    complete_position: int  # this chunk and the earlier ones hold every channel's audio up to it


class _ChannelBuffer:
    """The samples of `channel` from `position` on, which are not in a chunk yet."""

    def __init__(self, channel: int | None) -> None:
        self.channel = channel
        self.position = 0
        self.blocks: list[np.ndarray] = []

    def pop_window(self) -> np.ndarray:
        audio = np.concatenate(self.blocks)
        sample_count = get_window_length(audio)
        self.blocks = [audio[sample_count:]]
        self.position += sample_count
        return audio[:sample_count]


def split_into_chunks(
    blocks: Iterable[np.ndarray], channels: Sequence[int | None]
) -> Iterator[AudioChunk]:
    """Split each of `channels` at its own pauses, and yield the chunks in order of their start.

    `blocks` are [samples, len(channels)].
    """
    buffers = [_ChannelBuffer(channel) for channel in channels]
    end_position = complete_position = 0
    for block in blocks:
        end_position += len(block)
        for index, buffer in enumerate(buffers):
            buffer.blocks.append(block[:, index])
        while end_position - complete_position > MAX_WINDOW_SAMPLES:
            yield (chunk := _pop_earliest_chunk(buffers))
            complete_position = chunk.complete_position
    while complete_position < end_position:
        yield (chunk := _pop_earliest_chunk(buffers))
        complete_position = chunk.complete_position


def _pop_earliest_chunk(buffers: list[_ChannelBuffer]) -> AudioChunk:
    earliest = min(buffers, key=lambda buffer: buffer.position)
    start_position = earliest.position
    return AudioChunk(
        pcm=convert_to_pcm16(earliest.pop_window()).tobytes(),
        channel=earliest.channel,
        start_position=start_position,
        complete_position=min(buffer.position for buffer in buffers),
    )
