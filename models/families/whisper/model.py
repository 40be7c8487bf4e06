"""Whisper, composed from the autoregressive recognizer and the re-decoder."""

import numpy as np
import torch
import transformers

from models.autoregressive.decoder import Decoder
from models.autoregressive.recognizer import AutoregressiveRecognizer
from models.auxiliary.interface import AuxiliaryModels
from models.config import ModelConfig
from models.context import ModelContext
from models.families.whisper.adapter import WhisperAdapter
from models.families.whisper.encoder import AudioEncoder
from models.families.whisper.language_decoder import LanguageDecoder
from models.families.whisper.tokens import MIN_MULTILINGUAL_VOCAB_SIZE, SpecialTokens
from models.interface import Model, ReferenceFunction
from models.layers.weights import Weights
from models.loading.checkpoint import Checkpoint, CheckpointError
from models.loading.fingerprint import compute_fingerprint
from models.loading.language_aliases import LANGUAGE_NAMES, build_language_aliases
from models.loading.tokenizer import HuggingFaceTokenizer
from models.redecoding.language_routing import FallbackModel
from models.redecoding.redecoder import Redecoder
from models.redecoding.stream import PARTIAL_DECODE_INTERVAL_MS
from models.stream import Stream, StreamListener
from models.text.languages import UnsupportedLanguageError, resolve_language
from models.types import SAMPLE_RATE, DecodeOptions, ModelInfo

ARCHITECTURE = "WhisperForConditionalGeneration"
MAX_SEQUENCES = 256
# Checkpoints that lose at most 0.3 points of WER to grouped padding: whisper-base and -small.
GROUPED_PADDING_VALIDATED_FINGERPRINTS = {"03c5f3b63eaa337e", "fc01b8602a6f4c5e"}
FINGERPRINT_TENSOR_NAMES = ("model.encoder.layer_norm.weight", "model.decoder.layer_norm.weight")


class Whisper(Model):
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        context: ModelContext,
        auxiliary: AuxiliaryModels,
    ) -> None:
        super().__init__(checkpoint, config, context, auxiliary)
        max_sequences = min(MAX_SEQUENCES, context.profile.max_decode_sequences)
        tokenizer = HuggingFaceTokenizer(checkpoint.directory)
        special_tokens = SpecialTokens(tokenizer, checkpoint.config.vocab_size)
        weights = _load_weights(checkpoint, config, context)
        encoder = AudioEncoder(weights / "encoder", checkpoint.config)
        eos_id = special_tokens.eos_id
        text_decoder = LanguageDecoder(
            checkpoint, weights / "decoder", eos_token_id=eos_id, max_sequences=max_sequences
        )
        decoder = Decoder(
            text_decoder, context, eos_token_ids=[eos_id], max_sequences=max_sequences
        )
        adapter = WhisperAdapter(
            context,
            encoder=encoder,
            text_decoder=text_decoder,
            special_tokens=special_tokens,
            max_positions=checkpoint.config.max_target_positions,
            group_padding=_should_group_padding(weights, config, context),
        )
        self.info = _build_model_info(checkpoint, special_tokens, max_sequences)
        self._default_languages = get_default_languages(checkpoint, self.info)
        self.recognizer = AutoregressiveRecognizer(
            adapter=adapter,
            decoder=decoder,
            tokenizer=tokenizer,
            max_tokens_per_second=config.max_tokens_per_second,
            may_skip_speech=True,  # most often where the speaker changes
        )
        self.redecoder = Redecoder(
            self.recognizer,
            context=context,
            vad=auxiliary.vad,
            decode_fallback=config.decode_fallback,
            language_detector=adapter if special_tokens.is_multilingual else None,
        )
        if special_tokens.is_multilingual:
            self.fallback_model = FallbackModel(
                detector=adapter, transcriber=self.redecoder.transcriber
            )

    def open_stream(
        self, options: DecodeOptions, listener: StreamListener, is_live: bool
    ) -> Stream:
        if self._default_languages and not (options.language or options.candidate_languages):
            options = options.restrict_languages(self._default_languages)
        return self.redecoder.open_stream(options, listener, is_live)

    @staticmethod
    def load_reference(checkpoint: Checkpoint, torch_device: torch.device) -> ReferenceFunction:
        model = checkpoint.load_model(ARCHITECTURE, dtype=torch.float32).to(torch_device)
        processor = transformers.WhisperProcessor.from_pretrained(checkpoint.directory)

        def transcribe_audio(
            audio: np.ndarray, options: DecodeOptions, chunk_ms: int | None
        ) -> str:
            inputs = processor(audio, sampling_rate=SAMPLE_RATE, return_tensors="pt")
            task_options = {}
            if model.config.vocab_size >= MIN_MULTILINGUAL_VOCAB_SIZE:
                task_options = {"task": "transcribe", "language": options.language}
            output = model.generate(**inputs.to(torch_device), num_beams=1, **task_options)
            return processor.decode(
                output[0], skip_special_tokens=True, clean_up_tokenization_spaces=False
            )

        return transcribe_audio


def _load_weights(checkpoint: Checkpoint, config: ModelConfig, context: ModelContext) -> Weights:
    tensors = checkpoint.load_model(ARCHITECTURE).state_dict()
    # Whisper was trained in fp16, and the lower precision of bf16 changes its transcripts.
    return Weights.create(tensors, context.memory, config.precision, prefers_float16=True) / "model"


def _should_group_padding(weights: Weights, config: ModelConfig, context: ModelContext) -> bool:
    if context.profile.has_static_shapes:
        return False
    if config.full_padding is not None:
        return not config.full_padding
    fingerprint = compute_fingerprint(weights.tensors, FINGERPRINT_TENSOR_NAMES)
    return fingerprint in GROUPED_PADDING_VALIDATED_FINGERPRINTS


def get_default_languages(checkpoint: Checkpoint, info: ModelInfo) -> list[str]:
    """Resolve a fine-tune's `generation_config.language`: `fr`, `french` or `<|fr|>`."""
    value = getattr(checkpoint.generation_config, "language", None) or []
    names = [value] if isinstance(value, str) else value
    try:
        codes = [
            resolve_language(name.strip("<|>"), info.language_aliases, info.name) for name in names
        ]
    except UnsupportedLanguageError as error:
        raise CheckpointError(f"invalid `language` in generation_config.json: {error}") from None
    return list(dict.fromkeys(filter(None, codes)))


def _build_model_info(
    checkpoint: Checkpoint, special_tokens: SpecialTokens, max_sequences: int
) -> ModelInfo:
    # Turbo, which has a pruned decoder, was trained without translation and ignores that task.
    is_pruned = checkpoint.config.decoder_layers < checkpoint.config.encoder_layers
    return ModelInfo(
        name=checkpoint.name,
        language_aliases=build_language_aliases(special_tokens.language_ids),
        language_names=LANGUAGE_NAMES,
        max_concurrent_file_chunks=max_sequences,
        chunk_ms=PARTIAL_DECODE_INTERVAL_MS,
        can_translate=special_tokens.is_multilingual and not is_pruned,
    )
