"""A FIFO queue of a live session's input that keeps its contents in a temporary file."""

import logging
import os
import struct
import tempfile
from collections import deque
from collections.abc import Callable
from typing import BinaryIO

logger = logging.getLogger(__name__)

SPOOL_BLOCK_BYTES = 64 << 10
MAX_SESSION_SPOOL_BYTES = 256 << 20  # 2.3 hours of decoded audio
MAX_SERVER_SPOOL_BYTES = 4 << 30
_LENGTH_PREFIX = struct.Struct("<I")


class SpoolQuota:
    """The disk space of one front end's spools: an equal share of the server's `max_bytes`."""

    def __init__(
        self, get_frontend_count: Callable[[], int], max_bytes: int = MAX_SERVER_SPOOL_BYTES
    ) -> None:
        self.used_bytes = 0
        self._get_frontend_count = get_frontend_count
        self._max_bytes = max_bytes

    @property
    def available_bytes(self) -> int:
        return self._max_bytes // max(1, self._get_frontend_count()) - self.used_bytes


class Spool:
    """Queues records. Only the oldest and the newest block are in memory.

    The file has no name, reuses the blocks that have been read, and is deleted whenever it is
    empty. It grows to at most `max_bytes`, within `quota`. If it cannot grow, records stay in
    memory and `is_full` is true, so the caller must stop appending.
    """

    def __init__(self, quota: SpoolQuota, max_bytes: int = MAX_SESSION_SPOOL_BYTES) -> None:
        self.record_count = 0
        self._quota = quota
        self._max_bytes = max_bytes
        self._head = bytearray()  # precedes the blocks in the file
        self._tail = bytearray()  # follows them
        self._file: BinaryIO | None = None
        self._file_bytes = 0
        self._used_offsets: deque[int] = deque()  # oldest first
        self._free_offsets: list[int] = []
        self._has_logged_error = False

    @property
    def is_full(self) -> bool:
        return len(self._tail) >= SPOOL_BLOCK_BYTES

    def append_record(self, record: bytes) -> None:
        self._tail += _LENGTH_PREFIX.pack(len(record)) + record
        self.record_count += 1
        self._flush_tail()

    def pop_record(self) -> bytearray:
        """Remove and return the oldest record. `record_count` must be positive."""
        (length,) = _LENGTH_PREFIX.unpack(self._pop_bytes(_LENGTH_PREFIX.size))
        record = self._pop_bytes(length)
        self.record_count -= 1
        self._flush_tail()
        return record

    def close(self) -> None:
        """Delete the file, and return its space to the quota."""
        if self._file:
            self._file.close()
        self._quota.used_bytes -= self._file_bytes
        self._file, self._file_bytes, self._free_offsets = None, 0, []

    def _pop_bytes(self, byte_count: int) -> bytearray:
        while len(self._head) < byte_count and self._used_offsets:
            self._head += self._read_block()
        if len(self._head) < byte_count:
            self._head += self._tail
            self._tail.clear()
        data = self._head[:byte_count]
        del self._head[:byte_count]
        return data

    def _read_block(self) -> bytes:
        assert self._file
        offset = self._used_offsets.popleft()
        block = os.pread(self._file.fileno(), SPOOL_BLOCK_BYTES, offset)
        self._free_offsets.append(offset)
        if not self._used_offsets:
            self.close()
        return block

    def _flush_tail(self) -> None:
        try:
            while self.is_full and (self._free_offsets or self._try_grow_file()):
                self._write_block()
        except OSError as error:
            if not self._has_logged_error:
                logger.warning("Cannot spool live audio, so its client must wait: %s", error)
            self._has_logged_error = True
            if not self._used_offsets:
                self.close()

    def _try_grow_file(self) -> bool:
        if min(self._max_bytes - self._file_bytes, self._quota.available_bytes) < SPOOL_BLOCK_BYTES:
            return False
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._free_offsets.append(self._file_bytes)
        self._file_bytes += SPOOL_BLOCK_BYTES
        self._quota.used_bytes += SPOOL_BLOCK_BYTES
        return True

    def _write_block(self) -> None:
        assert self._file
        block = self._tail[:SPOOL_BLOCK_BYTES]
        if os.pwrite(self._file.fileno(), block, self._free_offsets[-1]) < SPOOL_BLOCK_BYTES:
            raise OSError("The file system is full")
        self._used_offsets.append(self._free_offsets.pop())
        del self._tail[:SPOOL_BLOCK_BYTES]
