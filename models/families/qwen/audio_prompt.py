"""Prepares a prompt for prefill, by encoding its audio into the text decoder's pool."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuda_cache.arena import ROWS, Pool, TensorSpec
from cuda_cache.lease import Lease
from cuda_cache.stage import make_buckets
from models.autoregressive.kv_cache import KV_PADDING_SLOTS, expand_indices
from models.batching.coroutine_batching import allocate_rows
from models.config import Precision
from models.context import ModelContext
from models.families.qwen.encoder import AudioEncoder, BlockRow
from models.families.qwen.text_decoder import AUDIO_PLACEHOLDER_ID, TextDecoder
from models.layers.weights import Weights
from models.types import MAX_WINDOW_SAMPLES

MAX_BATCH_BLOCKS = 192
BATCH_BLOCKS_PER_WINDOW = 32  # a 30 s window, rounded up to a bucket size


class AudioPromptEncoder:
    """Owns the `encode` stage, and the queue in which sequences wait for slots of `kv_pool`."""

    def __init__(self, encoder: AudioEncoder, kv_pool: Pool, context: ModelContext) -> None:
        self._encoder = encoder
        self._kv_pool = kv_pool
        self._kv_queue = context.add_allocation_queue(kv_pool)
        max_blocks = min(
            MAX_BATCH_BLOCKS, BATCH_BLOCKS_PER_WINDOW * context.profile.max_batch_windows
        )
        encode_stage = context.memory.add_stage(
            "encode",
            self._run_encode,
            [TensorSpec((ROWS, encoder.row_samples), torch.int16), BlockRow.make_spec()],
            make_buckets(max_blocks, min_size=4, steps_per_doubling=4),
        )
        self._encode_stage = context.add_async_stage(encode_stage)

    async def encode_prompt(
        self,
        samples: np.ndarray,
        *,
        prefix: Sequence[int],
        suffix: Sequence[int],
        max_new_tokens: int,
        kv_lease: Lease,
    ) -> tuple[int, list[int]]:
        """Allocate a sequence under `kv_lease`, and encode `samples` between the two token lists.

        Return the sequence's `kv_offset`, and the prompt's tokens with placeholders for the audio.
        """
        audio_tokens = [AUDIO_PLACEHOLDER_ID] * self._encoder.count_tokens(len(samples))
        tokens = [*prefix, *audio_tokens, *suffix]
        slot_count = len(tokens) + max_new_tokens + KV_PADDING_SLOTS
        kv_offset = await allocate_rows(self._kv_queue, kv_lease, slot_count)
        rows, pcm = self._encoder.build_inputs(samples, first_slot=kv_offset + len(prefix))
        await self._encode_stage(rows, pcm)
        return kv_offset, tokens

    def _run_encode(self, pcm: Tensor, rows: Tensor) -> None:
        blocks = BlockRow(*rows.unbind(1))
        embeddings = self._encoder(pcm, blocks)
        kv_slots = expand_indices(blocks.kv_slot, embeddings.shape[1])
        self._kv_pool["audio"][kv_slots] = embeddings.flatten(0, 1)


def build_network(
    transformers_model: Any, context: ModelContext, *, precision: Precision, max_sequences: int
) -> tuple[AudioPromptEncoder, TextDecoder]:
    """Load the two halves of a recognizer or an aligner, which share one pool."""
    config = transformers_model.config
    weights = Weights.create(transformers_model.state_dict(), context.memory, precision)
    encoder = AudioEncoder(weights / "model", config.audio_config)
    text_decoder = TextDecoder(
        weights,
        config.text_config,
        max_audio_tokens=encoder.count_tokens(MAX_WINDOW_SAMPLES),
        max_sequences=max_sequences,
    )
    return AudioPromptEncoder(encoder, text_decoder.kv_pool, context), text_decoder
