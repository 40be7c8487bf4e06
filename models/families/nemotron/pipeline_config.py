"""The chunk sizes, batch sizes and decode budgets of the live and file pipelines."""

from collections.abc import Collection
from dataclasses import dataclass

from cuda_cache.arena import CapacityRequest
from cuda_cache.stage import make_buckets
from models.config import DeviceProfile
from models.conformer.encoder import ENCODER_FRAME_MS
from models.conformer.heads.head import DecodeBudget
from models.families.nemotron.padding import count_chunks
from models.loading.checkpoint import CheckpointError
from models.types import MAX_WINDOW_SAMPLES

MIN_LIVE_BATCH_FRAMES = 16
MAX_LIVE_BATCH_FRAMES = 2048  # a larger batch adds latency and no throughput
FILE_SLOTS_PER_BATCH_WINDOW = 8


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    chunk_frames: int
    slots: CapacityRequest  # one per concurrent stream
    max_chunks_per_step: int  # of one stream; only its last step has more than one
    encode_buckets: list[int]  # batch sizes, in chunks
    decode_budget: DecodeBudget
    has_encoder_cache: bool = True  # not needed if every stream is encoded in a single step


def select_live_chunk_frames(
    model_name: str, chunk_sizes: Collection[int], chunk_ms: int | None, profile: DeviceProfile
) -> int:
    """Return the one of `chunk_sizes`, in frames, that lasts `chunk_ms`, or else the default."""
    if chunk_ms is None:
        candidates = [
            size for size in chunk_sizes if size * ENCODER_FRAME_MS >= profile.min_chunk_ms
        ]
        return min(candidates, default=max(chunk_sizes))
    supported_ms = sorted(size * ENCODER_FRAME_MS for size in chunk_sizes)
    if chunk_ms not in supported_ms:
        raise CheckpointError(f"{model_name} supports chunk_ms of {supported_ms}, not {chunk_ms}")
    return chunk_ms // ENCODER_FRAME_MS


def make_live_config(
    chunk_frames: int, stream_capacity: CapacityRequest, profile: DeviceProfile
) -> PipelineConfig:
    # A turn's last step has the tail padding, and the audio that arrived with the commit.
    max_chunks_per_step = count_chunks(0, chunk_frames) + 2
    max_batch_chunks = min(
        stream_capacity.requested * max_chunks_per_step,
        MAX_LIVE_BATCH_FRAMES // chunk_frames,
        profile.max_live_batch_chunks,
    )
    return PipelineConfig(
        chunk_frames=chunk_frames,
        slots=stream_capacity,
        max_chunks_per_step=max_chunks_per_step,
        encode_buckets=make_buckets(
            max(max_chunks_per_step, max_batch_chunks),
            min_size=max(1, MIN_LIVE_BATCH_FRAMES // chunk_frames),
            steps_per_doubling=4,
        ),
        decode_budget=DecodeBudget(
            window_frames=max(chunk_frames, 4), iteration_count=4 + chunk_frames // 2
        ),
    )


def make_file_config(chunk_frames: int, profile: DeviceProfile) -> PipelineConfig:
    slots = CapacityRequest(FILE_SLOTS_PER_BATCH_WINDOW * profile.max_batch_windows)
    if not profile.encodes_whole_windows:
        return PipelineConfig(
            chunk_frames=chunk_frames,
            slots=slots,
            max_chunks_per_step=1,
            encode_buckets=[8],
            decode_budget=DecodeBudget(
                window_frames=chunk_frames, iteration_count=4 * chunk_frames
            ),
        )
    chunks_per_window = count_chunks(MAX_WINDOW_SAMPLES, chunk_frames)
    return PipelineConfig(
        chunk_frames=chunk_frames,
        slots=slots,
        max_chunks_per_step=chunks_per_window,
        encode_buckets=make_buckets(
            profile.max_batch_windows * chunks_per_window, min_size=4, steps_per_doubling=2
        ),
        decode_budget=DecodeBudget(window_frames=16, iteration_count=32),
        has_encoder_cache=False,
    )
