"""A fake device for testing the memory layer's policy, and a way to fill a real GPU."""

import itertools
import subprocess
import sys
import weakref
from contextlib import contextmanager

import torch

from cuda_cache.device import Device, Graph


class FakeClock:
    now = 1000.0

    def __call__(self):
        return self.now


class FakeGraphPool:
    """Like a CUDA graph pool, it grows with each larger capture, and is freed only by a trim."""

    max_block_bytes = 0


class FakeGraphCapturer:
    def __init__(self, device):
        self.device, self.stream_id = device, next(device.stream_ids)
        self.reset_pool()

    def reset_pool(self):
        self.pool_ref = lambda: None

    def warm_up(self, launch):
        launch()

    def capture(self, launch):
        pool = self.pool_ref() or FakeGraphPool()
        if not self.pool_ref():
            self.pool_ref = weakref.ref(pool)
            self.device.pool_bytes[self.pool_ref] = 0
        self.device.capturing_pool = pool
        try:
            output = launch()
        finally:
            self.device.capturing_pool = None

        def replay(pool=pool):  # the default argument keeps the pool alive
            self.device.is_replaying = True
            output.copy_(launch())
            self.device.is_replaying = False

        return Graph(replay, output)


class FakeDevice(Device):
    supports_graphs = True

    def __init__(self, total_bytes):
        super().__init__()
        self.total_bytes = total_bytes
        self.pool_bytes = {}  # by weak reference to the pool
        self.stream_ids = itertools.count()
        self.capturing_pool = None
        self.is_replaying = False
        self.block_ref, self.block_bytes = lambda: None, 0
        self.last_allocation_bytes = self.peak_bytes = 0

    def allocate(self, size_bytes):
        """Simulate a temporary allocation by a stage's function."""
        pool, self.last_allocation_bytes = self.capturing_pool, size_bytes
        if self.is_replaying or (pool and size_bytes <= pool.max_block_bytes):
            return
        if self.get_reserved_bytes() + size_bytes > self.total_bytes:
            raise torch.OutOfMemoryError("the fake device is out of memory")
        self.peak_bytes = max(self.peak_bytes, self.get_reserved_bytes() + size_bytes)
        if pool:
            pool.max_block_bytes = size_bytes
            self.pool_bytes[weakref.ref(pool)] += size_bytes

    def allocate_block(self, size_bytes):
        if size_bytes > self.get_free_bytes():
            raise torch.OutOfMemoryError("the fake device is out of memory")
        block = FakeGraphPool()
        self.block_ref, self.block_bytes = weakref.ref(block), size_bytes
        return block

    def get_block_bytes(self):
        return self.block_bytes if self.block_ref() else 0

    def get_free_bytes(self):
        return self.total_bytes - self.get_reserved_bytes()

    def get_reserved_bytes(self):
        return sum(self.pool_bytes.values()) + self.get_block_bytes()

    def measure_peak_bytes(self, function):
        function()
        return self.last_allocation_bytes

    def trim(self):
        self.pool_bytes = {ref: size for ref, size in self.pool_bytes.items() if ref()}

    def create_capturer(self, use_side_stream):
        return FakeGraphCapturer(self)


OCCUPY_MEMORY_SCRIPT = """
import sys, torch
reserve, blocks = torch.empty(int(sys.argv[1]), dtype=torch.uint8, device="cuda"), []
for size in (1 << 30, 1 << 25, 1 << 20):
    try:
        while True:
            blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except RuntimeError:
        pass
del reserve
torch.cuda.empty_cache()
print("full", flush=True)
sys.stdin.read()
"""


@contextmanager
def occupy_gpu_memory(free_bytes):
    """Run another process that allocates all of the GPU's free memory except `free_bytes`."""
    command = [sys.executable, "-c", OCCUPY_MEMORY_SCRIPT, str(free_bytes)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stdout.readline() == "full\n"
        yield
