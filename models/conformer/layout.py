"""The chunk table, which describes an encoder batch to `ops` and `kernels`.

It is an int32 tensor [batch, len(ChunkColumn)], with one row per chunk of a stream.

A chunk depends on earlier frames. Those that are not in the batch are in the ring buffer of the
stream's slot, with frame t at index t % ring_size. Only a stream's first chunk in a batch writes
to the ring buffer, so a stream may have several chunks in one batch only if they are its last.
A ring buffer is one chunk longer than the history that is read from it, so a step never overwrites
its own inputs and can be retried.
"""

from enum import IntEnum

import torch
from torch import Tensor


class ChunkColumn(IntEnum):
    SLOT = 0  # the index of the stream's ring buffers
    POSITION = 1  # the chunk's first frame, counted from the start of the stream
    IN_BATCH_FRAMES = 2  # the number of the stream's frames in the preceding rows of this batch


def make_chunk_table(*, slot: Tensor, position: Tensor, in_batch_frames: Tensor) -> Tensor:
    """Stack columns of shape [batch] in the order of `ChunkColumn`."""
    return torch.stack([slot, position, in_batch_frames], 1)
