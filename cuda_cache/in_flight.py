"""The steps that the device has not finished."""

from collections.abc import Callable
from typing import Generic, TypeVar

StepT = TypeVar("StepT")


class InFlightSteps(Generic[StepT]):
    """Launched steps, oldest first, and the callbacks that must wait for them.

    Steps may finish out of order, because some run on a side stream.
    """

    def __init__(self) -> None:
        self.steps: list[StepT] = []
        # Entry i runs once steps[0] to steps[i] have all been removed.
        self._deferred: list[list[Callable[[], None]]] = []

    def add(self, step: StepT) -> None:
        self.steps.append(step)
        self._deferred.append([])

    def remove(self, step: StepT) -> None:
        """Record that `step` has finished, and run the callbacks that no longer wait for any."""
        index = self.steps.index(step)
        del self.steps[index]
        callbacks = self._deferred.pop(index)
        if index > 0:
            self._deferred[index - 1] += callbacks
            return
        for callback in callbacks:
            callback()

    def call_when_finished(self, callback: Callable[[], None]) -> None:
        """Call `callback` once every step that is in flight now has finished."""
        if self._deferred:
            self._deferred[-1].append(callback)
        else:
            callback()
