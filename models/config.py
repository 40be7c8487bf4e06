"""The settings of one model, and the batch sizes and defaults of each device type."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["auto", "fp32", "16", "8"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """One model's settings. A family ignores those that do not apply to it."""

    chunk_ms: int | None  # live audio per step of a cache-aware model; None selects by device
    decoder_type: str | None  # `rnnt` or `ctc`; None selects the checkpoint's default
    precision: Precision  # of weights and activations; `Weights.create` resolves it
    keyword_weight: float  # scales keyword boosting; 0 disables it
    max_tokens_per_second: float  # of audio, for autoregressive decoding
    decode_fallback: bool  # whether to decode again after a failed hallucination check
    full_padding: bool | None  # whether Whisper encodes all its padding; None selects by checkpoint


@dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """The defaults and batch sizes that suit one type of device."""

    default_models: tuple[str, ...]  # in order of preference
    default_max_streams: int
    default_max_files: int
    max_frontends: int
    step_timeout_seconds: float  # after which the supervisor restarts an engine
    file_step_deadline_seconds: float  # how long one file step may delay live streams

    min_chunk_ms: int  # the default live chunk is the model's shortest one of at least this length
    max_live_batch_chunks: int  # live chunks per encoder batch
    max_batch_windows: int  # 30 s windows per encoder batch
    max_decode_sequences: int  # sequences per autoregressive decode batch
    decode_steps_per_launch: int  # tokens per launch, which amortises the host's overhead
    # Whether a cache-aware encoder takes a 30 s window in one step, or one chunk per step.
    encodes_whole_windows: bool
    has_static_shapes: bool  # whether tensor shapes must be independent of the audio's length


DEVICE_PROFILES = {
    "cpu": DeviceProfile(
        default_models=("nvidia/parakeet-tdt-0.6b-v3", "openai/whisper-base"),
        default_max_streams=8,
        default_max_files=32,
        max_frontends=1,  # the model needs the other cores
        step_timeout_seconds=300,
        file_step_deadline_seconds=0.25,
        min_chunk_ms=560,
        max_live_batch_chunks=16,
        max_batch_windows=1,
        max_decode_sequences=8,
        decode_steps_per_launch=1,
        encodes_whole_windows=False,  # a whole window would block live streams for seconds
        has_static_shapes=False,
    ),
    "cuda": DeviceProfile(
        default_models=("nvidia/nemotron-3.5-asr-streaming-0.6b",),
        default_max_streams=256,
        default_max_files=512,
        max_frontends=8,
        step_timeout_seconds=10,
        file_step_deadline_seconds=0.01,
        min_chunk_ms=160,
        max_live_batch_chunks=2048,
        max_batch_windows=16,
        max_decode_sequences=384,
        decode_steps_per_launch=8,
        encodes_whole_windows=True,
        has_static_shapes=True,  # required by CUDA graphs
    ),
}
