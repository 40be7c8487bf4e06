"""The cache-aware FastConformer encoder: from PCM samples to frames, one chunk at a time."""

import torch
from torch import Tensor

from cuda_cache.arena import Pool, TensorSpec
from models.conformer.blocks import (
    ENCODER_FRAME_SAMPLES,
    ConformerBlock,
    ConformerFeatures,
    compute_position_encodings,
)
from models.conformer.config import ConformerConfig
from models.conformer.streaming_blocks import (
    CausalConvolution,
    CausalSubsampling,
    ChunkedAttention,
    LayerState,
)
from models.features.mel import HOP_SAMPLES, STFT_WINDOW_SAMPLES
from models.layers.weights import Weights
from models.types import SAMPLE_RATE

ENCODER_FRAME_MS = 1000 * ENCODER_FRAME_SAMPLES // SAMPLE_RATE
# Encoder frame t depends on mel frames 8t - 14 to 8t. Recomputing this overlap is cheap, and makes
# feature extraction and subsampling stateless. Pre-emphasis needs one more sample.
LEFT_CONTEXT_SAMPLES = 14 * HOP_SAMPLES + STFT_WINDOW_SAMPLES // 2 + 1
DISTANCE_ALIGNMENT = 8  # position tables are padded to a multiple of this, for tensor cores


def get_window_samples(frame_count: int) -> int:
    """Return the input length for `frame_count` frames, including `LEFT_CONTEXT_SAMPLES`."""
    last_frame_center = (frame_count - 1) * ENCODER_FRAME_SAMPLES
    return LEFT_CONTEXT_SAMPLES + last_frame_center + STFT_WINDOW_SAMPLES // 2


class CacheAwareEncoder:
    """Encodes chunks of any of `chunk_sizes` frames, with the left context in per-slot caches."""

    def __init__(self, weights: Weights, config: ConformerConfig, chunk_sizes: set[int]) -> None:
        self._config = config
        self._dtype = weights.dtype
        self._width, _, self._kernel_size = weights["layers.0.conv.depthwise_conv.weight"].shape
        self._features = ConformerFeatures(weights.memory, config)
        self._subsampling = CausalSubsampling(weights / "subsampling", config.scales_input)
        encodings = {
            size: compute_position_encodings(self._list_distances(size), weights)
            for size in chunk_sizes
        }
        layers = [weights / "layers" / index for index in range(config.encoder_layer_count)]
        self._blocks = [
            ConformerBlock(layer, ChunkedAttention(layer, encodings), CausalConvolution(layer))
            for layer in layers
        ]

    def get_cache_specs(self, chunk_frames: int, slot_count: int) -> dict[str, TensorSpec]:
        """Return the pool tensors that `__call__` needs. `slot_count` may be `ROWS`."""
        layer_count, width, dtype = len(self._blocks), self._width, self._dtype
        kv_frames = self._get_attended_frames(chunk_frames)
        conv_frames = self._kernel_size - 1 + chunk_frames
        return {
            "kv_cache": TensorSpec((layer_count, slot_count, kv_frames, 2 * width), dtype),
            "conv_cache": TensorSpec((layer_count, slot_count, conv_frames, width), dtype),
        }

    def __call__(self, pcm: Tensor, chunk_table: Tensor, pool: Pool) -> Tensor:
        """Encode int16 `pcm` [batch, window samples] to [batch, chunk_frames, width].

        `layout` describes `chunk_table`. The caches in `pool` are updated in place.
        """
        mel = self._features.compute_log_mel(self._features.apply_preemphasis(pcm))
        x = self._subsampling(mel, chunk_table)
        for block, kv_cache, conv_cache in zip(self._blocks, pool["kv_cache"], pool["conv_cache"]):
            x = block(
                x, LayerState(kv_cache=kv_cache, conv_cache=conv_cache, chunk_table=chunk_table)
            )
        return x.unflatten(0, (len(chunk_table), -1))

    def _get_attended_frames(self, chunk_frames: int) -> int:
        """A frame attends to its own chunk, and to the whole chunks within the left context."""
        return (self._config.left_context_frames[chunk_frames] // chunk_frames + 1) * chunk_frames

    def _list_distances(self, chunk_frames: int) -> Tensor:
        """Return the query-key distances in the position tables, from 1 - `chunk_frames`."""
        distance_count = self._get_attended_frames(chunk_frames) + chunk_frames - 1
        distance_count += -distance_count % DISTANCE_ALIGNMENT
        return torch.arange(distance_count) - (chunk_frames - 1)
