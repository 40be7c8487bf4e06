"""The directory of the engines' sockets. Its mode, 0700, keeps other users from connecting."""

import contextlib
import logging
import os
import stat
from pathlib import Path

log = logging.getLogger(__name__)


class UnsafeDirectoryError(Exception):
    """The socket directory has been replaced by one that another user can access."""


def get_socket_path(directory: Path, engine_index: int) -> Path:
    return directory / f"engine-{engine_index}"


def restore_socket_directory(directory: Path) -> None:
    """Create `directory` again if it has been deleted, as cleaners of temporary files do.

    Raises OSError if it cannot be created, and UnsafeDirectoryError if it is not private.
    """
    if not os.path.lexists(directory):
        with contextlib.suppress(FileExistsError):  # another process was first
            directory.mkdir(mode=stat.S_IRWXU, parents=True)
            log.warning("The socket directory %s was deleted, and has been recreated", directory)
    status = directory.lstat()
    is_private = status.st_uid == os.geteuid() and not status.st_mode & (
        stat.S_IRWXG | stat.S_IRWXO
    )
    if not (stat.S_ISDIR(status.st_mode) and is_private):
        raise UnsafeDirectoryError(
            f"the socket directory {directory} is not private: it has owner {status.st_uid} "
            f"and mode {stat.filemode(status.st_mode)}"
        )
