"""Serves a cache-aware FastConformer, with one pipeline for live streams and one for files."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace

from models.auxiliary.interface import AuxiliaryModels
from models.auxiliary.vad_gate import SpeechGate
from models.config import ModelConfig
from models.conformer.config import ConformerCheckpoint
from models.conformer.encoder import ENCODER_FRAME_MS, CacheAwareEncoder
from models.conformer.heads.keywords import MAX_KEYWORD_CHARACTERS, KeywordTokenizer
from models.conformer.heads.loading import load_head
from models.conformer.nemo_checkpoint import load_nemo_checkpoint
from models.context import ModelContext
from models.families.nemotron import reference
from models.families.nemotron.candidate_stream import CandidateLanguageStream
from models.families.nemotron.level_gate import LevelGate
from models.families.nemotron.locales import NEMOTRON_LANGUAGE_NAMES, get_locales
from models.families.nemotron.pipeline import ModelComponents, Pipeline
from models.families.nemotron.pipeline_config import (
    make_file_config,
    make_live_config,
    select_live_chunk_frames,
)
from models.families.nemotron.stream import NemotronStream
from models.families.nemotron.transformers_checkpoint import load_transformers_checkpoint
from models.interface import Model, ReferenceFunction
from models.layers.weights import Weights
from models.loading.checkpoint import Checkpoint
from models.loading.language_aliases import build_language_aliases
from models.stream import Stream, StreamListener
from models.text.languages import get_iso_code
from models.types import DecodeOptions, ModelInfo


class Nemotron(Model):
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        context: ModelContext,
        auxiliary: AuxiliaryModels,
    ) -> None:
        super().__init__(checkpoint, config, context, auxiliary)
        name, profile = checkpoint.name, context.profile
        conformer = _load_checkpoint(checkpoint)
        chunk_sizes = conformer.config.left_context_frames.keys()
        live_frames = select_live_chunk_frames(name, chunk_sizes, config.chunk_ms, profile)
        file_frames = max(chunk_sizes)

        weights = Weights.create(conformer.tensors, context.memory, config.precision)
        components = ModelComponents(
            encoder=CacheAwareEncoder(
                weights / "encoder", conformer.config, {live_frames, file_frames}
            ),
            head=load_head(name, conformer, weights, config),
            tokenizer=conformer.tokenizer,
            keyword_tokenizer=KeywordTokenizer(conformer.tokenizer, conformer.config.blank_id),
            language=conformer.config.language,
        )
        live_config = make_live_config(live_frames, context.stream_capacity, profile)
        file_config = make_file_config(file_frames, profile)
        self.live_pipeline = Pipeline("live", components, live_config, context)
        self.file_pipeline = Pipeline("files", components, file_config, context)
        self.live_pools = [self.live_pipeline.pool]
        self._vad = auxiliary.vad
        self._prompt_ids = conformer.config.prompt_ids
        self._default_prompt_id = conformer.config.default_prompt_id
        self.info = ModelInfo(
            name=name,
            language_aliases=build_language_aliases(get_locales(conformer.config)),
            language_names=NEMOTRON_LANGUAGE_NAMES,
            max_concurrent_file_chunks=file_config.slots.requested,
            chunk_ms=live_frames * ENCODER_FRAME_MS,
            max_keyword_characters=MAX_KEYWORD_CHARACTERS,
        )

    def open_stream(
        self, options: DecodeOptions, listener: StreamListener, is_live: bool
    ) -> Stream:
        candidates = options.candidate_languages if self._prompt_ids else ()
        if len(set(map(get_iso_code, candidates))) == 1:  # locales of one language
            options, candidates = replace(options, language=candidates[0]), ()
        open_pipeline_stream = partial(self._open_pipeline_stream, is_live)
        if is_live:  # the front end has normalised the level of a file
            return LevelGate(self._vad, partial(open_pipeline_stream, options), options, listener)
        open_inner: Callable[[StreamListener], Stream] = partial(open_pipeline_stream, options)
        if candidates:
            open_inner = partial(CandidateLanguageStream, open_pipeline_stream, options)
        return SpeechGate(self._vad, open_inner, options, listener, is_live)

    def _open_pipeline_stream(
        self, is_live: bool, options: DecodeOptions, listener: StreamListener
    ) -> NemotronStream:
        pipeline = self.live_pipeline if is_live else self.file_pipeline
        prompt_id = self._prompt_ids.get(options.language or "", self._default_prompt_id)
        return NemotronStream(pipeline, prompt_id, options, listener, is_live)

    @staticmethod
    def load_reference(checkpoint: Checkpoint, torch_device: torch.device) -> ReferenceFunction:
        return reference.load_reference(checkpoint, torch_device)


def _load_checkpoint(checkpoint: Checkpoint) -> ConformerCheckpoint:
    if checkpoint.nemo_path:
        return load_nemo_checkpoint(checkpoint)
    return load_transformers_checkpoint(checkpoint)
