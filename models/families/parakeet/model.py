"""Serves a full-context FastConformer. Live turns are decoded again as they grow."""

import torch

from models.auxiliary.interface import AuxiliaryModels
from models.config import ModelConfig
from models.conformer.config import ConformerCheckpoint
from models.conformer.full_context.encoder import FullContextEncoder
from models.conformer.heads.keywords import MAX_KEYWORD_CHARACTERS
from models.conformer.heads.loading import load_head
from models.conformer.nemo_checkpoint import load_nemo_checkpoint
from models.context import ModelContext
from models.families.parakeet import reference
from models.families.parakeet.recognizer import ParakeetRecognizer
from models.families.parakeet.transformers_checkpoint import load_transformers_checkpoint
from models.interface import Model, ReferenceFunction
from models.layers.weights import Weights
from models.loading.checkpoint import Checkpoint
from models.loading.fingerprint import compute_fingerprint
from models.loading.language_aliases import LANGUAGE_NAMES, build_language_aliases
from models.redecoding.language_routing import LanguageRouter
from models.redecoding.redecoder import Redecoder
from models.redecoding.stream import PARTIAL_DECODE_INTERVAL_MS
from models.stream import Stream, StreamListener
from models.types import DecodeOptions, ModelInfo

# Checkpoints that lose at most 0.3 points of WER in int8. docs/models.md has the measurements.
INT8_VALIDATED_FINGERPRINTS = {"cb7916a7dee8cbb7"}  # nvidia/parakeet-tdt-0.6b-v3
# No checkpoint file lists its languages. Only the multilingual vocabulary has language tokens.
MULTILINGUAL_TOKEN = "<|predict_lang|>"
MULTILINGUAL_LANGUAGES = (
    *("bg", "cs", "da", "de", "el", "en", "es", "et", "fi", "fr", "hr", "hu", "it"),
    *("lt", "lv", "mt", "nl", "pl", "pt", "ro", "ru", "sk", "sl", "sv", "uk"),
)


class Parakeet(Model):
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        context: ModelContext,
        auxiliary: AuxiliaryModels,
    ) -> None:
        super().__init__(checkpoint, config, context, auxiliary)
        conformer = _load_checkpoint(checkpoint)
        weights = Weights.create(
            conformer.tensors,
            context.memory,
            config.precision,
            is_int8_validated=_get_fingerprint(conformer) in INT8_VALIDATED_FINGERPRINTS,
        )
        self.recognizer = ParakeetRecognizer(
            FullContextEncoder(weights / "encoder", conformer.config),
            load_head(checkpoint.name, conformer, weights, config),
            conformer.tokenizer,
            context,
        )
        languages = _get_languages(conformer)
        self.language_router = LanguageRouter(languages)
        self.redecoder = Redecoder(
            self.recognizer,
            context=context,
            vad=auxiliary.vad,
            decode_fallback=config.decode_fallback,
            reads_prompt=False,
            language_router=self.language_router,
        )
        self.info = ModelInfo(
            name=checkpoint.name,
            language_aliases=build_language_aliases(languages),
            language_names=LANGUAGE_NAMES,
            max_concurrent_file_chunks=self.recognizer.pool.request.requested,
            chunk_ms=PARTIAL_DECODE_INTERVAL_MS,
            max_keyword_characters=MAX_KEYWORD_CHARACTERS,
        )

    def open_stream(
        self, options: DecodeOptions, listener: StreamListener, is_live: bool
    ) -> Stream:
        return self.redecoder.open_stream(options, listener, is_live)

    @staticmethod
    def load_reference(checkpoint: Checkpoint, torch_device: torch.device) -> ReferenceFunction:
        return reference.load_reference(checkpoint, torch_device)


def _load_checkpoint(checkpoint: Checkpoint) -> ConformerCheckpoint:
    if checkpoint.nemo_path:
        return load_nemo_checkpoint(checkpoint)
    return load_transformers_checkpoint(checkpoint)


def _get_fingerprint(conformer: ConformerCheckpoint) -> str:
    layers = range(conformer.config.encoder_layer_count)
    names = [f"encoder.layers.{index}.norm_out.weight" for index in layers]
    return compute_fingerprint(conformer.tensors, names)


def _get_languages(conformer: ConformerCheckpoint) -> tuple[str, ...]:
    """Any language is accepted for a checkpoint whose languages are unknown."""
    is_multilingual = conformer.tokenizer.get_token_id(MULTILINGUAL_TOKEN) is not None
    return MULTILINGUAL_LANGUAGES if is_multilingual else tuple(LANGUAGE_NAMES)
