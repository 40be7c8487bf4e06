"""An upload's file, shared between its request and a decoder thread."""

import io
import threading
from typing import BinaryIO


class SharedFile(io.RawIOBase):
    """A read-only view of `file` that is at end of file once it is closed. It does not own `file`.

    A thread cannot be cancelled, so a decoder may outlive the request of a client that disconnects.
    It then stops at its next read. On a closed file, PyAV would print a traceback for each read.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file: BinaryIO = file
        self._lock = threading.Lock()

    def read(self, size: int = -1) -> bytes:
        with self._lock:
            return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._lock:
            return self._file.seek(offset, whence)

    def close(self) -> None:
        """Wait for a read in progress. After that, no thread uses `file`."""
        with self._lock:
            self._file = io.BytesIO()
