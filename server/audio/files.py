"""Incremental decoding of any file that FFmpeg reads into mono chunks that are split at pauses."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import BinaryIO, Literal

import av
import numpy as np

from models.types import SAMPLE_RATE
from server.audio.blocks import BlockReader, ReplayBuffer
from server.audio.channel_groups import find_channel_groups
from server.audio.chunks import AudioChunk, split_into_chunks
from server.audio.concatenation import MIN_FILE_BYTES, split_concatenated
from server.audio.container import AudioDecodeError, TrackGroup, group_tracks
from server.audio.crosstalk import mute_crosstalk
from server.audio.downmix import conform_channels, downmix_channels, downmix_groups, stack_tracks
from server.audio.file_slice import FileSlice
from server.audio.track import read_track

MAX_SEPARATE_CHANNELS = 8  # the cost of comparing channels grows with the square of their number
NO_SAMPLES_MESSAGE = "The file holds no audio samples that can be decoded."

ChannelMode = Literal["auto", "mix", "separate"]


def decode_track_groups(
    file: BinaryIO, max_seconds: float, channel_mode: ChannelMode
) -> Iterator[Iterator[AudioChunk]]:
    """Yield an iterator of chunks for each track group that has samples, the default group first.

    A caller advances to the next group when a group has no speech. Raises AudioDecodeError, also
    during iteration, if `file` cannot be decoded or is longer than `max_seconds`.
    """
    parts = split_concatenated(file)
    has_samples = False
    for group_index, group in enumerate(group_tracks(parts[0])):
        read_blocks = partial(_read_blocks, parts, group, group_index, max_seconds)
        chunks = _decode_channels(read_blocks, group, channel_mode)
        if first_chunk := next(chunks, None):
            has_samples = True
            yield itertools.chain([first_chunk], chunks)
    if not has_samples:
        raise AudioDecodeError(NO_SAMPLES_MESSAGE)


def decode_file_chunks(file: BinaryIO, max_seconds: float) -> Iterator[bytes]:
    """Return the mix of the first track group as consecutive chunks of 16 kHz mono 16-bit PCM.

    A chunk has at most MAX_WINDOW_SAMPLES. The errors are those of `decode_track_groups`.
    """
    return (chunk.pcm for chunk in next(decode_track_groups(file, max_seconds, "mix")))


def _decode_channels(
    read_blocks: BlockReader, group: TrackGroup, channel_mode: ChannelMode
) -> Iterator[AudioChunk]:
    if channel_mode == "separate":
        return _decode_separately(read_blocks, group.channel_count)
    if channel_mode == "auto" and 1 < group.channel_count <= MAX_SEPARATE_CHANNELS:
        return _decode_by_content(read_blocks, group)
    return _decode_mix(read_blocks)


def _decode_mix(read_blocks: BlockReader) -> Iterator[AudioChunk]:
    blocks = (samples[:, None] for samples in downmix_channels(read_blocks()))
    return split_into_chunks(blocks, [None])


def _decode_separately(read_blocks: BlockReader, channel_count: int) -> Iterator[AudioChunk]:
    if channel_count > MAX_SEPARATE_CHANNELS:
        raise AudioDecodeError(
            f"The file has {channel_count} channels; "
            f"the limit with `channels=separate` is {MAX_SEPARATE_CHANNELS}."
        )
    return split_into_chunks(conform_channels(read_blocks(), channel_count), range(channel_count))


def _decode_by_content(read_blocks: BlockReader, group: TrackGroup) -> Iterator[AudioChunk]:
    """Examine the channels in a first pass, and decode the groups of them in a second."""
    channel_count, center_index = group.channel_count, group.center_index
    buffer = ReplayBuffer(read_blocks)
    channel_groups = find_channel_groups(
        conform_channels(buffer.preview(), channel_count), channel_count, center_index
    )
    if len(channel_groups) == 1:
        return _decode_mix(buffer.replay)
    channels = [channel_group[0] for channel_group in channel_groups]
    blocks = downmix_groups(conform_channels(buffer.replay(), channel_count), channel_groups)
    center_column = None if center_index is None else channels.index(center_index)
    return split_into_chunks(mute_crosstalk(blocks, center_column), channels)


def _read_blocks(
    parts: list[FileSlice], first_group: TrackGroup, group_index: int, max_seconds: float
) -> Iterator[np.ndarray]:
    if len(parts) == 1:
        return _limit_duration(_decode_tracks(parts[0], first_group), max_seconds)
    return _limit_duration(_decode_parts(parts, group_index), max_seconds)


def _limit_duration(blocks: Iterable[np.ndarray], max_seconds: float) -> Iterator[np.ndarray]:
    sample_count = 0
    for block in blocks:
        sample_count += len(block)
        if sample_count > max_seconds * SAMPLE_RATE:
            raise AudioDecodeError(
                f"The audio is longer than this server's limit of {max_seconds:g} s."
            )
        yield block


def _decode_parts(parts: list[FileSlice], group_index: int) -> Iterator[np.ndarray]:
    """Decode concatenated files. Skipping one would lose its speech and shift all later times."""
    for number, part in enumerate(parts, 1):
        try:
            groups = group_tracks(part)
            blocks = _decode_tracks(part, groups[group_index % len(groups)])
            if (first_block := next(blocks, None)) is None:
                raise AudioDecodeError(NO_SAMPLES_MESSAGE)
            yield first_block
            yield from blocks
        except AudioDecodeError as error:
            if part.size >= MIN_FILE_BYTES:  # otherwise the upload was cut off in a header
                message = f"In file {number} of the {len(parts)} that are concatenated: {error}"
                raise AudioDecodeError(message) from None


def _decode_tracks(file: FileSlice, group: TrackGroup) -> Iterator[np.ndarray]:
    try:
        yield from stack_tracks([read_track(file, index) for index in group.track_indices])
    except av.FFmpegError as error:
        raise AudioDecodeError(f"FFmpeg cannot convert the audio: {error.strerror}.") from None
