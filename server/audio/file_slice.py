"""A byte range of an upload, as a file object."""

import io
from itertools import repeat
from typing import BinaryIO

BLOCK_BYTES = 1 << 20


class FileSlice(io.RawIOBase):
    """Bytes `start` to `stop` of `file`. Each slice has its own position, so reads interleave."""

    def __init__(self, file: BinaryIO, start: int, stop: int) -> None:
        self._file = file
        self._start = start
        self._position = 0
        self.size = stop - start

    def reopen(self) -> "FileSlice":
        """Return a new slice of the same range, at position 0."""
        return FileSlice(self._file, self._start, self._start + self.size)

    def read(self, size: int = -1) -> bytes:
        remaining_bytes = self.size - self._position
        self._file.seek(self._start + self._position)
        data = self._file.read(remaining_bytes if size < 0 else min(size, remaining_bytes))
        self._position += len(data)
        return data

    def read_at(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes from `offset`, without changing the position."""
        file = self.reopen()
        file.seek(offset)
        return file.read(size)

    def is_zero_filled(self, offset: int) -> bool:
        """Return whether only zeros follow `offset`, as in a file that was preallocated."""
        blocks = map(self.read_at, range(offset, self.size, BLOCK_BYTES), repeat(BLOCK_BYTES))
        return not any(block.strip(b"\0") for block in blocks)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self.size
        self._position = min(self.size, max(0, offset))
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
