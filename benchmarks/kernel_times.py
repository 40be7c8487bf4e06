"""Profiles the GPU time per kernel for a batch of files, without the server.

    python -m benchmarks.kernel_times CHECKPOINT WAV COPIES LANGUAGE

Settings come from the KEEL_ variables. Side streams are disabled, because overlapping stages would
inflate each other's kernel times.
"""

import sys
from unittest.mock import patch

import soundfile
from torch.profiler import ProfilerActivity, profile

from cuda_cache.cuda import CudaDevice
from cuda_cache.memory import MemoryScope
from tests.support.model_harness import ModelHarness

MAX_LISTED_KERNELS = 16
MAX_NAME_CHARACTERS = 90


def load_without_side_streams(checkpoint):
    add_stage = MemoryScope.add_stage

    def add_serial_stage(*arguments, use_side_stream=False, **options):
        return add_stage(*arguments, **options)

    with patch.object(MemoryScope, "add_stage", add_serial_stage):
        return ModelHarness(checkpoint, CudaDevice())


def main(checkpoint, wav_path, copy_count, language):
    harness = load_without_side_streams(checkpoint)
    recordings = [soundfile.read(wav_path, dtype="int16")[0]] * int(copy_count)
    harness.transcribe_files(recordings, language=language)  # warm-up
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        harness.transcribe_files(recordings, language=language)
    ms_per_file = {
        kernel.key: kernel.device_time_total / 1000 / len(recordings)
        for kernel in trace.key_averages()
    }
    print(f"{sum(ms_per_file.values()):7.3f} ms per file, of which")
    for name in sorted(ms_per_file, key=ms_per_file.get, reverse=True)[:MAX_LISTED_KERNELS]:
        print(f"{ms_per_file[name]:7.3f} {name[:MAX_NAME_CHARACTERS]}")


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
