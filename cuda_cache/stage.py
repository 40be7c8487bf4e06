"""A batched function that replays a CUDA graph when one is available, and else runs eagerly."""

import bisect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cuda_cache.arena import ROWS, TensorSpec
from cuda_cache.device import AsyncOutput, Device, HostInput, LaunchFunction
from cuda_cache.graphs import GraphCache, GraphGroup


def make_buckets(max_size: int, min_size: int = 1, steps_per_doubling: int = 1) -> list[int]:
    """Return batch sizes from `min_size` to `max_size`, evenly spaced between powers of two."""
    sizes = [min(min_size, max_size)]
    while sizes[-1] < max_size:
        power_of_two = 1 << (sizes[-1].bit_length() - 1)
        sizes.append(min(max_size, sizes[-1] + max(min_size, power_of_two // steps_per_doubling)))
    return sizes


def make_int_spec(column_count: int, dtype: torch.dtype = torch.int64) -> TensorSpec:
    """Return the spec of an integer stage input of shape [rows, column_count]."""
    return TensorSpec((ROWS, column_count), dtype)


class Stage:
    """Copies host arrays to static inputs, runs `function` on them, and downloads its output.

    A batch is padded to the next size in `buckets`. Padding rows are zeros in the last input, and
    undefined in the others. `function` must not synchronize with the host, and must be safe to run
    again after a partial failure.

    Stages run in call order, except with `use_side_stream`. Such a stage overlaps the others, so it
    must not access pool rows that an unfinished call of another stage accesses.
    """

    def __init__(
        self,
        *,
        name: str,
        function: Callable[..., Tensor | None],
        input_specs: Sequence[TensorSpec],
        buckets: Sequence[int],
        use_side_stream: bool,
        device: Device,
        cache: GraphCache,
    ) -> None:
        self.name = name
        self.buckets = buckets
        self.capacity = buckets[-1]
        self._function = function
        self._device = device
        self._cache = cache
        self._inputs = [
            spec.create_zeros(self.capacity, device.torch_device) for spec in input_specs
        ]
        self.group: GraphGroup | None = None
        self._use_stream: Callable[[], AbstractContextManager[object]] = nullcontext
        if device.supports_graphs:
            capturer = device.create_capturer(use_side_stream)
            self.group = GraphGroup(
                name=name, capturer=capturer, buckets=buckets, make_launch=self._make_padding_launch
            )
            cache.groups.append(self.group)
            if use_side_stream:
                self._use_stream = capturer.use_stream

    def __call__(self, *arrays: HostInput) -> AsyncOutput:
        """Launch a batch. There is one array per input, and the last determines the row count."""
        row_count = len(arrays[-1])
        if row_count > self.capacity:
            raise ValueError(
                f"Stage {self.name!r} got row_count={row_count}: capacity is {self.capacity}"
            )
        with self._use_stream():
            output = self._cache.oom_retry.run(partial(self._run, row_count, arrays))
            return self._device.download(None if output is None else output[:row_count])

    def warm_up(self) -> int:
        """Run every bucket eagerly, and return the peak temporary memory in bytes."""
        if self.group is None:
            return self._device.measure_peak_bytes(self._make_padding_launch(1))
        warm_up = self.group.capturer.warm_up
        self.group.expected_bytes = max(
            self._device.measure_peak_bytes(partial(warm_up, self._make_padding_launch(bucket)))
            for bucket in self.buckets
        )
        return self.group.expected_bytes

    def close(self) -> None:
        """Free the graphs and inputs, and drop the reference to the model."""
        if self.group:
            self._cache.remove_group(self.group)
        self.group, self._inputs = None, []
        del self._function

    def _run(self, row_count: int, arrays: Sequence[HostInput]) -> Tensor | None:
        if self.group is None:
            self._upload(row_count, arrays)
            return self._run_eagerly(row_count)
        bucket = self.buckets[bisect.bisect_left(self.buckets, row_count)]
        graph = self._cache.get_graph(self.group, bucket)  # first, as a capture zeroes the inputs
        self._upload(bucket, arrays)
        if graph is None:
            self.group.eager_count += 1
            return self._run_eagerly(bucket)
        self.group.replay_count += 1
        graph.replay()
        return graph.output

    def _upload(self, padded_row_count: int, arrays: Sequence[HostInput]) -> None:
        last = np.asarray(arrays[-1])
        for array, target in zip(arrays[:-1], self._inputs[:-1], strict=True):
            self._device.upload(array, target[: len(last)])
        padding = np.zeros_like(last, shape=(padded_row_count - len(last), *last.shape[1:]))
        self._device.upload([last, padding], self._inputs[-1][:padded_row_count])

    def _run_eagerly(self, row_count: int) -> Tensor | None:
        with torch.no_grad():
            return self._function(*(tensor[:row_count] for tensor in self._inputs))

    def _make_padding_launch(self, row_count: int) -> LaunchFunction:
        """Zero the inputs, so that the returned launch accesses only scratch rows."""
        for tensor in self._inputs:
            tensor.zero_()
        return partial(self._run_eagerly, row_count)
