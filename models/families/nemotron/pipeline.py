"""Nemotron at one chunk size: a pool of slots, the stages, and the batch that runs them."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from cuda_cache.arena import ROWS, TensorSpec
from cuda_cache.memory import MemoryScope
from cuda_cache.stage import make_buckets, make_int_spec
from models.batching.batch_queue import InFlightBatch
from models.conformer.encoder import CacheAwareEncoder, get_window_samples
from models.conformer.heads.head import Head, unbatch_output
from models.conformer.heads.keywords import (
    KeywordTokenizer,
    add_keyword_stage,
    make_keyword_rows,
)
from models.conformer.heads.layout import DecodeColumn
from models.conformer.layout import make_chunk_table
from models.context import ModelContext
from models.families.nemotron.pipeline_config import PipelineConfig
from models.families.nemotron.slot_gains import SlotGains
from models.families.nemotron.stream import ENCODER_FRAME_BYTES, NemotronStream
from models.loading.tokenizer import Tokenizer
from models.types import SAMPLE_BYTES


class EncodeColumn(IntEnum):
    """The encode stage's input, with one row per chunk. `ChunkColumn` describes the first three."""

    SLOT = 0
    POSITION = 1
    IN_BATCH_FRAMES = 2
    PROMPT_ID = 3


@dataclass(frozen=True, kw_only=True)
class ModelComponents:
    """The parts of a model that its pipelines share."""

    encoder: CacheAwareEncoder
    head: Head
    tokenizer: Tokenizer
    keyword_tokenizer: KeywordTokenizer
    language: str | None  # an ISO 639 code, if the model is monolingual


class Pipeline:
    """Runs batches of streams. A step encodes their new chunks into the pool, and then decodes."""

    def __init__(
        self, name: str, components: ModelComponents, config: PipelineConfig, context: ModelContext
    ) -> None:
        self.components = components
        self.config = config
        self.tokenizer = components.tokenizer
        self.language = components.language
        self.window_bytes = get_window_samples(config.chunk_frames) * SAMPLE_BYTES
        self.stride_bytes = config.chunk_frames * ENCODER_FRAME_BYTES
        self.pending_keyword_streams: set[NemotronStream] = set()  # their slots need an upload

        cache_slot_count = ROWS if config.has_encoder_cache else 1
        specs = components.encoder.get_cache_specs(config.chunk_frames, cache_slot_count)
        specs |= components.head.get_pool_specs(config.max_chunks_per_step * config.chunk_frames)
        self.pool = context.memory.create_pool(name, specs, config.slots)
        self.slot_gains = SlotGains(self.pool.scratch_rows + config.slots.requested)
        self.slot_queue = context.add_allocation_queue(self.pool)
        self._add_stages(name, context.memory)
        self.batch_queue = context.add_batch_queue(self.encode_stage, self._launch_batch)

    def _add_stages(self, name: str, memory: MemoryScope) -> None:
        pcm_spec = TensorSpec((ROWS, self.window_bytes // SAMPLE_BYTES), torch.int16)
        self.encode_stage = memory.add_stage(
            f"{name}/encode",
            self._encode,
            [pcm_spec, make_int_spec(len(EncodeColumn), torch.int32)],
            self.config.encode_buckets,
        )
        max_batch_streams = min(self.encode_stage.capacity, self.config.slots.requested)
        self.decode_stage = memory.add_stage(
            f"{name}/decode",
            self._decode,
            [make_int_spec(len(DecodeColumn), torch.int32)],
            make_buckets(max_batch_streams, min_size=8),
        )
        self._keyword_stage = add_keyword_stage(memory, f"{name}/keywords", self.pool)

    def _launch_batch(self, batch: list[NemotronStream]) -> InFlightBatch:
        if self.pending_keyword_streams:
            self._upload_keywords(self.pending_keyword_streams.intersection(batch))
        streams = np.empty((len(batch), len(DecodeColumn)), np.int64)
        streams[:, DecodeColumn.SLOT] = [stream.slot for stream in batch]
        streams[:, DecodeColumn.CURSOR] = [stream.cursor for stream in batch]
        streams[:, DecodeColumn.END] = [stream.end for stream in batch]
        streams[:, DecodeColumn.HAS_KEYWORDS] = [stream.has_keywords for stream in batch]
        streams[:, DecodeColumn.POSITION] = [stream.position for stream in batch]
        self._launch_encode(batch, streams)
        return InFlightBatch(self.decode_stage(streams), unbatch_output)

    def _launch_encode(self, batch: list[NemotronStream], streams: np.ndarray) -> None:
        """Encode the new chunks of `batch`, if any. `streams` is its decode stage input."""
        chunk_counts = np.array([stream.chunk_count for stream in batch], np.int64)
        stream_indices = np.arange(len(batch)).repeat(chunk_counts)  # for each chunk
        if not len(stream_indices):
            return
        first_rows = chunk_counts.cumsum() - chunk_counts
        chunk_indices = np.arange(len(stream_indices)) - first_rows[stream_indices]
        in_batch_frames = chunk_indices * self.config.chunk_frames
        positions = streams[stream_indices, DecodeColumn.POSITION]
        prompt_ids = np.array([stream.prompt_id for stream in batch], np.int64)

        chunks = np.empty((len(stream_indices), len(EncodeColumn)), np.int64)
        chunks[:, EncodeColumn.SLOT] = streams[stream_indices, DecodeColumn.SLOT]
        chunks[:, EncodeColumn.POSITION] = positions + in_batch_frames
        chunks[:, EncodeColumn.IN_BATCH_FRAMES] = in_batch_frames
        chunks[:, EncodeColumn.PROMPT_ID] = prompt_ids[stream_indices]
        windows = self.slot_gains.amplify_windows(
            self._gather_windows(batch, stream_indices, chunk_indices),
            slots=chunks[:, EncodeColumn.SLOT],
            end_frames=chunks[:, EncodeColumn.POSITION] + self.config.chunk_frames,
        )
        self.encode_stage(windows, chunks)

    def _gather_windows(
        self, batch: list[NemotronStream], stream_indices: np.ndarray, chunk_indices: np.ndarray
    ) -> np.ndarray:
        """Return int16 [chunks, window samples]. A chunk index counts within its stream's step."""
        window_bytes, offsets = self.window_bytes, (chunk_indices * self.stride_bytes).tolist()
        windows = [
            memoryview(batch[index].audio)[offset : offset + window_bytes]
            for index, offset in zip(stream_indices.tolist(), offsets)
        ]
        return np.frombuffer(b"".join(windows), np.int16).reshape(len(windows), -1)

    def _upload_keywords(self, streams: set[NemotronStream]) -> None:
        for stream in streams:
            blocks = self.components.keyword_tokenizer.encode_blocks(stream.options)
            if len(blocks):
                self._keyword_stage(blocks, make_keyword_rows(stream.slot, len(blocks)))
            stream.has_keywords = len(blocks) > 0
            self.pending_keyword_streams.remove(stream)

    def _encode(self, pcm: Tensor, chunks: Tensor) -> None:
        config, components = self.config, self.components
        slot = chunks[:, EncodeColumn.SLOT]
        in_batch_frames = chunks[:, EncodeColumn.IN_BATCH_FRAMES]
        chunk_table = make_chunk_table(
            slot=slot if config.has_encoder_cache else torch.zeros_like(slot),
            position=chunks[:, EncodeColumn.POSITION],
            in_batch_frames=in_batch_frames,
        )
        encoded = components.encoder(pcm, chunk_table, self.pool)
        projected = components.head.project_frames(encoded, chunks[:, EncodeColumn.PROMPT_ID])
        frames_by_chunk = self.pool["frames"].unflatten(1, (-1, config.chunk_frames))
        frames_by_chunk[slot, in_batch_frames // config.chunk_frames] = projected

    def _decode(self, streams: Tensor) -> Tensor:
        return self.components.head(streams, self.pool, self.config.decode_budget)
