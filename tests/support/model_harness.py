"""Drives a model as the engine does, without processes or sockets."""

import math
from dataclasses import dataclass, field

import pytest
import torch

from cuda_cache.cuda import CudaDevice
from cuda_cache.device import Device
from models.batching.coroutine_batching import Task
from models.batching.traffic_class import TrafficClass
from models.types import DecodeOptions, Transcript
from server.engine.loading import load_models
from server.settings import Settings


@dataclass
class RecordingListener:
    deltas: list = field(default_factory=list)
    consumed: list = field(default_factory=list)  # the `consumed_samples` of each delta
    final: Transcript | None = None
    error: Exception | None = None

    def on_text(self, text, consumed_samples, partial_text="", tokens=()):
        self.deltas.append(text)
        self.consumed.append(consumed_samples)

    def on_final(self, transcript):
        self.final = transcript

    def on_error(self, error):
        self.error = error


class ModelHarness:
    """One model, loaded from `source` with the server's `settings`."""

    def __init__(self, source, device, **settings):
        self.loaded = load_models(Settings(model=[str(source)], **settings), device)
        self.memory = self.loaded.memory
        self.executor = self.loaded.executor
        self.vad = self.loaded.auxiliary.vad
        [self.model] = self.loaded.models.values()
        device.set_memory_limit(1 << 60)  # reference models run in the same process

    def run_until_idle(self):
        self.executor.run_until_idle()

    def open_stream(self, is_live, **options):
        """Return a stream whose `recording` attribute is its listener."""
        listener = RecordingListener()
        stream = self.model.open_stream(DecodeOptions(**options), listener, is_live)
        stream.recording = listener
        return stream

    def transcribe_files(self, recordings, **options):
        """Return the final transcript of each array of samples in `recordings`."""
        streams = [self.open_stream(False, **options) for _ in recordings]
        for stream, samples in zip(streams, recordings):
            stream.feed(samples.tobytes(), is_last=True)
        self.run_until_idle()
        assert [stream.recording.error for stream in streams] == [None] * len(streams)
        return [stream.recording.final for stream in streams]

    def feed_streams(self, streams, recordings, frame_sizes):
        """Feed each stream in frames of its own size, starting one round after the previous stream.

        Return the listeners.
        """
        frame_count = max(math.ceil(len(r) / size) for r, size in zip(recordings, frame_sizes))
        for tick in range(frame_count + len(streams)):
            for delay, (stream, samples, size) in enumerate(zip(streams, recordings, frame_sizes)):
                start = (tick - delay) * size
                if 0 <= start < len(samples):
                    is_last = start + size >= len(samples)
                    stream.feed(samples[start : start + size].tobytes(), is_last)
            self.run_until_idle()
        assert [stream.recording.error for stream in streams] == [None] * len(streams)
        return [stream.recording for stream in streams]

    def transcribe_live(self, recordings, frame_sizes, **options):
        streams = [self.open_stream(True, **options) for _ in recordings]
        return self.feed_streams(streams, recordings, frame_sizes)

    def run_coroutines(self, awaitables):
        """Run `awaitables` concurrently as file tasks, and return their results."""
        results = {}

        async def store_result(index, awaitable):
            results[index] = await awaitable

        def fail_test(error):
            pytest.fail(repr(error))

        for index, awaitable in enumerate(awaitables):
            coroutine = store_result(index, awaitable)
            Task(coroutine, on_error=fail_test, traffic_class=TrafficClass.LONG_FILE).resume()
        self.run_until_idle()
        return [results[index] for index in range(len(results))]

    def run_coroutine(self, awaitable):
        return self.run_coroutines([awaitable])[0]

    def fill_pools_with_nan(self):
        """Overwrite every row, so that reading a previous owner's data corrupts the result."""
        for pool in self.memory.pools:
            for name in pool.specs:
                pool[name].fill_(float("nan") if pool[name].is_floating_point() else 7)

    def count_rows_in_use(self):
        return sum(pool.rows_in_use for pool in self.memory.pools)


def compute_relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def make_fp32_device(device_type):
    return Device() if device_type == "cpu" else CudaDevice(dtype=torch.float32)
