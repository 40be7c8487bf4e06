"""The single release path for the resources of a stream or a job."""

from collections.abc import Callable
from typing import Self


class Lease:
    """Cleanup callbacks for a stream's resources. `release` runs each once, in LIFO order."""

    __slots__ = ("_cleanups", "is_released")

    def __init__(self) -> None:
        self._cleanups: list[Callable[[], None]] = []
        self.is_released = False

    def add_cleanup(self, cleanup: Callable[[], None]) -> None:
        """Call `cleanup` on release, or immediately if the lease is already released."""
        if self.is_released:
            cleanup()
        else:
            self._cleanups.append(cleanup)

    def release(self) -> None:
        self.is_released = True
        while self._cleanups:
            self._cleanups.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
