"""The layout of a clip in a stage's input: contiguous, across one row per block.

Copying audio is the largest part of an engine's host time. The host therefore only lists the
arrays of a padded clip, the upload copies them once, and the device extracts overlapping blocks.
"""

import numpy as np
import torch
from torch import Tensor

from models.types import MAX_WINDOW_SAMPLES

_SILENCE = np.zeros(2 * MAX_WINDOW_SAMPLES, np.int16)


def get_silence(sample_count: int) -> np.ndarray:
    """Return a view of shared zeros, which the caller must not modify."""
    return _SILENCE[:sample_count]


def reflect_pad(samples: np.ndarray, length: int, margin: int) -> list[np.ndarray]:
    """Return arrays that concatenate to `samples`, zero-padded to `length` and then reflected.

    The reflection adds `margin` samples at each end.
    """
    head, tail = samples[1 : margin + 1], samples[length - 1 - margin : length - 1]
    zeros_before = get_silence(margin - len(head))
    zeros_after = get_silence(length - len(samples) + margin - len(tail))
    return [zeros_before, head[::-1], samples, zeros_after, tail[::-1]]


def extract_blocks(pcm: Tensor, block_index: Tensor, size: int, stride: int) -> Tensor:
    """Return [rows, size]: for each row of `pcm`, the block `block_index` of its clip.

    The clip starts `block_index` rows earlier, and its blocks are `stride` samples apart.
    """
    first_row = torch.arange(len(pcm), device=pcm.device) - block_index
    return pcm.flatten().unfold(0, size, 1)[first_row * pcm.shape[1] + block_index * stride]
