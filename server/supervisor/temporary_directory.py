"""Checks the temporary directory at startup, and creates the directory of the engines' sockets."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import zmq

from server.ipc.socket_directory import get_socket_path
from server.supervisor.errors import ServerError

log = logging.getLogger(__name__)

SHORT_TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm")


@contextlib.contextmanager
def create_socket_directory(engine_count: int) -> Iterator[Path]:
    """Yield a new directory of mode 0700 whose socket paths fit in `sockaddr_un`, then delete it.

    Raises ServerError if there is no such location.
    """
    parents = [_find_temporary_directory(), *SHORT_TEMPORARY_DIRECTORIES]
    for parent in parents:
        try:
            directory = Path(tempfile.mkdtemp(prefix="keel-", dir=parent))
        except OSError:
            continue
        try:
            longest_path = get_socket_path(directory, engine_count - 1)
            if len(bytes(longest_path)) <= zmq.IPC_PATH_MAX_LEN:
                yield directory
                return
        finally:
            shutil.rmtree(directory, ignore_errors=True)
    raise ServerError(
        f"cannot create a socket with a path of at most {zmq.IPC_PATH_MAX_LEN} bytes in any of "
        f"{', '.join(parents)}: set TMPDIR to a writable directory with a shorter path"
    )


def _find_temporary_directory() -> str:
    """Return the first of `tempfile`'s candidates that accepts a write, or raise ServerError."""
    try:
        directory = tempfile.gettempdir()
    except FileNotFoundError as error:
        raise ServerError(
            f"{error.strerror}: set TMPDIR to a writable directory with free space"
        ) from None
    requested = os.environ.get("TMPDIR") or "/tmp"
    if Path(requested).resolve() != Path(directory).resolve():
        log.warning("Cannot write to %s, so temporary files go to %s", requested, directory)
    return directory
