"""How clips of different lengths share one batch without padding to the longest.

A clip occupies consecutive rows of `BLOCK_FRAMES` encoder frames, and the batch is processed as one
long sequence. At least one padding frame follows each clip, which separates it from the next in
the STFT and the subsampling. Attention and the convolution module use `ClipBounds`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from models.conformer.blocks import ENCODER_FRAME_SAMPLES
from models.features.mel import HOP_SAMPLES
from models.types import MAX_WINDOW_SAMPLES

BLOCK_FRAMES = 4
BLOCK_SAMPLES = BLOCK_FRAMES * ENCODER_FRAME_SAMPLES
SUBSAMPLING_FACTOR = ENCODER_FRAME_SAMPLES // HOP_SAMPLES


def count_frames(sample_count: int) -> int:
    """Return the number of encoder frames in a clip."""
    return math.ceil(sample_count // HOP_SAMPLES / SUBSAMPLING_FACTOR)


def count_blocks(sample_count: int) -> int:
    """Return the number of rows that a clip and its padding frame occupy."""
    return count_frames(sample_count) // BLOCK_FRAMES + 1


MAX_CLIP_BLOCKS = count_blocks(MAX_WINDOW_SAMPLES)
MAX_CLIP_FRAMES = MAX_CLIP_BLOCKS * BLOCK_FRAMES


@dataclass(frozen=True, kw_only=True)
class ClipBounds:
    """For each frame of a batch, the range of frames that hold its clip's audio.

    Both tensors are [frames]. A padding frame lies outside its own range, which may be empty.
    """

    start: Tensor
    stop: Tensor


@dataclass(frozen=True, kw_only=True)
class PackedClips:
    """For each row of a batch, its index in its clip, and that clip's length. Both are [rows]."""

    block_index: Tensor
    sample_count: Tensor

    @property
    def first_row(self) -> Tensor:
        rows = torch.arange(len(self.block_index), device=self.block_index.device)
        return rows - self.block_index

    def get_lengths(self, mel_stride: int) -> Tensor:
        """Return each row's clip length [rows], in units of `mel_stride` mel frames."""
        return (self.sample_count // HOP_SAMPLES + mel_stride - 1) // mel_stride

    def make_mask(self, lengths: Tensor, steps_per_block: int) -> Tensor:
        """Return [rows, steps_per_block], which is true for the steps within `lengths` [rows]."""
        steps = torch.arange(steps_per_block, device=lengths.device)
        return steps < (lengths - self.block_index * steps_per_block)[:, None]

    def make_mel_mask(self, mel_stride: int) -> Tensor:
        steps_per_block = BLOCK_FRAMES * SUBSAMPLING_FACTOR // mel_stride
        return self.make_mask(self.get_lengths(mel_stride), steps_per_block)

    def make_bounds(self) -> ClipBounds:
        start = self.first_row * BLOCK_FRAMES
        stop = start + self.get_lengths(SUBSAMPLING_FACTOR)
        return ClipBounds(
            start=start.int().repeat_interleave(BLOCK_FRAMES),
            stop=stop.int().repeat_interleave(BLOCK_FRAMES),
        )
