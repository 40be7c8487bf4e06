"""Times Nemotron's live step on a GPU, without sockets, and lists its slowest kernels.

python -m benchmarks.nemotron_step CHECKPOINT [CHUNK_MS]
"""

import sys

import numpy as np
from torch.profiler import ProfilerActivity, profile
from triton.testing import do_bench

from cuda_cache.cuda import CudaDevice
from models.conformer.heads.layout import DecodeColumn
from models.families.nemotron.pipeline import EncodeColumn
from models.types import SAMPLE_BYTES, DecodeOptions
from server.engine.loading import load_models
from server.settings import Settings

MAX_STREAMS = 1024
STEADY_STATE_POSITION = 700  # in frames; every ring buffer is full by then
KEYWORD_COUNT = 100
TOKENS_PER_KEYWORD = 4
REPORTED_KERNEL_COUNT = 14


def get_replay_function(stage, row_count):
    bucket = min(size for size in stage.buckets if size >= row_count)
    return stage.group.graphs[bucket].replay


def prepare_step(pipeline, stream_count, has_keywords=False):
    """Upload one steady-state batch. Return the functions that replay its encode and decode."""
    slots = np.random.permutation(MAX_STREAMS)[:stream_count] + 1
    pcm = np.random.normal(0, 500, (stream_count, pipeline.window_bytes // SAMPLE_BYTES))
    chunks = np.zeros((stream_count, len(EncodeColumn)), int)
    chunks[:, EncodeColumn.SLOT] = slots
    chunks[:, EncodeColumn.POSITION] = STEADY_STATE_POSITION
    pipeline.encode_stage(pcm.astype(np.int16), chunks)

    streams = np.zeros((stream_count, len(DecodeColumn)), int)
    streams[:, DecodeColumn.SLOT] = slots
    streams[:, DecodeColumn.END] = pipeline.config.chunk_frames
    streams[:, DecodeColumn.HAS_KEYWORDS] = has_keywords
    pipeline.decode_stage(streams).wait()
    stages = (pipeline.encode_stage, pipeline.decode_stage)
    return [get_replay_function(stage, stream_count) for stage in stages]


def fill_random_keywords(pipeline):
    """Give every slot the same keywords, which are random sequences of tokens."""
    components = pipeline.components
    tokens = np.random.randint(2, components.head.blank_id, (KEYWORD_COUNT, TOKENS_PER_KEYWORD))
    texts = (b"".join(map(components.tokenizer.get_token_bytes, row)) for row in tokens.tolist())
    options = DecodeOptions(keywords=tuple(text.decode(errors="ignore") for text in texts))
    row = components.keyword_tokenizer.encode_blocks(options).ravel()
    keywords = pipeline.pool["keywords"]
    keywords[:, : len(row)] = keywords.new_tensor(row)


def print_step_time(label, stream_count, chunk_ms, replay_functions):
    encode_ms, decode_ms = (do_bench(replay, return_mode="median") for replay in replay_functions)
    max_stream_count = stream_count * chunk_ms / (encode_ms + decode_ms)
    print(
        f"{stream_count:5} {label}: encode {encode_ms:.2f} + decode {decode_ms:.2f} ms, "
        f"{max_stream_count:.0f} streams"
    )


def print_slowest_kernels(replay_functions):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for replay in replay_functions:
            replay()
    kernels = sorted(trace.key_averages(), key=lambda kernel: -kernel.device_time_total)
    for kernel in kernels[:REPORTED_KERNEL_COUNT]:
        print(f"{kernel.device_time_total:8.0f} us {kernel.count:4} x {kernel.key[:90]}")


def main(checkpoint, chunk_ms=160):
    settings = Settings(model=[checkpoint], chunk_ms=chunk_ms, max_streams=MAX_STREAMS)
    [model] = load_models(settings, CudaDevice()).models.values()
    pipeline = model.live_pipeline
    max_rows = min(1000, pipeline.encode_stage.capacity)
    for row_count in (1, 64, 256, max_rows):
        print_step_time("rows", row_count, settings.chunk_ms, prepare_step(pipeline, row_count))
    fill_random_keywords(pipeline)
    replay_functions = prepare_step(pipeline, max_rows, has_keywords=True)
    label = f"rows with {KEYWORD_COUNT} keywords"
    print_step_time(label, max_rows, settings.chunk_ms, replay_functions)
    print_slowest_kernels(replay_functions)


if __name__ == "__main__":
    main(*sys.argv[1:])
