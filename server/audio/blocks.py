"""Regrouping and replaying of a stream of sample blocks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

MAX_REPLAY_BYTES = 16 << 20  # over two minutes of stereo

# Decodes audio from its start, into blocks of [samples, channels].
BlockReader = Callable[[], Iterator[np.ndarray]]


class ReplayBuffer:
    """Reads the start of some audio and then all of it, and decodes a short start only once."""

    def __init__(self, read_blocks: BlockReader) -> None:
        self._read_blocks = read_blocks
        self._blocks = read_blocks()
        self._buffered_blocks: deque[np.ndarray] = deque()
        self._read_bytes = 0

    def preview(self) -> Iterator[np.ndarray]:
        """Yield blocks from the start. The caller may stop at any block."""
        for block in self._blocks:
            self._read_bytes += block.nbytes
            self._buffered_blocks.append(block)
            if self._read_bytes > MAX_REPLAY_BYTES:
                self._buffered_blocks.clear()
            yield block

    def replay(self) -> Iterator[np.ndarray]:
        """Yield every block from the start. Call this once, after `preview`."""
        if self._read_bytes > MAX_REPLAY_BYTES:
            self._blocks = self._read_blocks()
        while self._buffered_blocks:
            yield self._buffered_blocks.popleft()
        yield from self._blocks


def resize_blocks(blocks: Iterable[np.ndarray], block_samples: int) -> Iterator[np.ndarray]:
    """Yield the same samples in blocks of [block_samples, ...]. The last block may be shorter."""
    buffered_blocks: list[np.ndarray] = []
    buffered_samples = 0
    for block in blocks:
        buffered_blocks.append(block)
        buffered_samples += len(block)
        while buffered_samples >= block_samples:
            audio = np.concatenate(buffered_blocks)
            yield audio[:block_samples]
            buffered_blocks = [audio[block_samples:]]
            buffered_samples -= block_samples
    if buffered_samples:
        yield np.concatenate(buffered_blocks)
