"""Launches the scheduler's batches and delivers their results, without blocking on the device."""

import time
from dataclasses import dataclass

from cuda_cache.in_flight import InFlightSteps
from cuda_cache.memory import MemoryManager
from cuda_cache.recovery import OutOfDeviceMemoryError
from models.batching.batch_queue import InFlightBatch
from models.batching.isolation import fail_request
from server.engine.scheduler import ScheduledBatch, Scheduler


@dataclass(frozen=True, eq=False)
class _Step:
    scheduled: ScheduledBatch
    launched: InFlightBatch


class StepExecutor:
    def __init__(self, scheduler: Scheduler, memory: MemoryManager) -> None:
        self._scheduler = scheduler
        self._in_flight: InFlightSteps[_Step] = memory.in_flight
        self._timer = memory.device.create_timer()  # at most one step in flight has a deadline

    @property
    def oldest_launch_time(self) -> float | None:
        """When the oldest step in flight was scheduled, by `time.monotonic`."""
        steps = self._in_flight.steps
        return steps[0].scheduled.scheduled_at if steps else None

    def step(self, has_live_sessions: bool = False) -> bool:
        """Launch at most one batch, and finish the completed ones. Return False if idle."""
        has_admitted = self._scheduler.admit_waiting_work()
        in_flight = [step.scheduled for step in self._in_flight.steps]
        batch = self._scheduler.schedule(time.monotonic(), in_flight, has_live_sessions)
        if batch is not None:
            self._launch(batch)
        # Query the newest step first, so that steps on one CUDA stream finish in launch order.
        completed = [s for s in reversed(self._in_flight.steps) if s.launched.output.is_ready()]
        for step in reversed(completed):
            self._finish(step)
        return has_admitted or batch is not None or bool(in_flight)

    def run_until_idle(self) -> None:
        while self.step():
            pass

    def _launch(self, batch: ScheduledBatch) -> None:
        """Launch `batch`, or the largest part of it that does not fail."""
        while batch.items:
            try:
                launched = self._launch_with_timer(batch)
            except Exception as error:
                batch = self._handle_launch_error(batch, error)
            else:
                self._in_flight.add(_Step(batch, launched))
                return

    def _launch_with_timer(self, batch: ScheduledBatch) -> InFlightBatch:
        if not batch.has_deadline:
            return batch.queue.launch(batch.items)
        self._timer.start()
        launched = batch.queue.launch(batch.items)
        self._timer.stop()
        return launched

    def _handle_launch_error(self, batch: ScheduledBatch, error: Exception) -> ScheduledBatch:
        """Return the batch to try next, which has no items if there is nothing to try."""
        if smaller_batch := self._scheduler.shrink_batch(batch, error, time.monotonic()):
            return smaller_batch
        item = batch.items.pop()
        if isinstance(error, OutOfDeviceMemoryError):
            item.fail(error)
        else:
            fail_request(item.fail, error)
        return batch

    def _finish(self, step: _Step) -> None:
        batch = step.scheduled
        self._in_flight.remove(step)
        if batch.has_deadline:
            self._scheduler.update_row_budget(batch, self._timer.get_seconds())
        _deliver_results(step)
        self._scheduler.on_batch_finished(batch, time.monotonic())


def _deliver_results(step: _Step) -> None:
    items, output = step.scheduled.items, step.launched.output.wait()
    try:
        results = step.launched.unbatch(output)
    except Exception as error:  # it cannot be attributed to one item
        for item in items:
            fail_request(item.fail, error)
        return
    for item, result in zip(items, results):
        try:
            item.on_result(result)
        except Exception as error:
            fail_request(item.fail, error)
