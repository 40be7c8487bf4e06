"""Qwen3-ASR, composed from the autoregressive recognizer and the re-decoder."""

import numpy as np
import torch
import transformers

from models.autoregressive.decoder import Decoder
from models.autoregressive.recognizer import AutoregressiveRecognizer
from models.auxiliary.interface import AuxiliaryModels
from models.config import ModelConfig
from models.context import ModelContext
from models.families.qwen.adapter import QwenAdapter
from models.families.qwen.audio_prompt import build_network
from models.families.qwen.checkpoint_format import is_aligner, load_transformers_model
from models.families.qwen.template import (
    EOS_TOKENS,
    LANGUAGE_NAMES,
    PromptTemplate,
    format_header,
    render_chat_template,
)
from models.families.qwen.text_decoder import MAX_TEXT_TOKENS
from models.interface import Model, ReferenceFunction
from models.loading.checkpoint import Checkpoint, CheckpointError
from models.loading.language_aliases import build_language_aliases
from models.loading.tokenizer import HuggingFaceTokenizer
from models.redecoding.redecoder import Redecoder
from models.redecoding.stream import PARTIAL_DECODE_INTERVAL_MS
from models.stream import Stream, StreamListener
from models.text.language_identifier import TextLanguageIdentifier
from models.types import DecodeOptions, ModelInfo

# The default token limit is three times this, and would take most of a sequence's KV slots.
INITIAL_TOKENS_PER_SECOND = 8


class Qwen(Model):
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        context: ModelContext,
        auxiliary: AuxiliaryModels,
    ) -> None:
        if is_aligner(checkpoint):
            raise CheckpointError(
                f"{checkpoint.name} aligns but does not transcribe: pass it as --aligner"
            )
        super().__init__(checkpoint, config, context, auxiliary)
        max_sequences = context.profile.max_decode_sequences
        model = load_transformers_model(checkpoint)
        tokenizer = HuggingFaceTokenizer(checkpoint.directory)
        template = PromptTemplate(checkpoint, tokenizer, model.config.audio_token_id)
        prompt_encoder, text_decoder = build_network(
            model, context, precision=config.precision, max_sequences=max_sequences
        )
        decoder = Decoder(
            text_decoder,
            context,
            eos_token_ids=tokenizer.encode_with_control_tokens(EOS_TOKENS),
            max_sequences=max_sequences,
        )
        adapter = QwenAdapter(
            prompt_encoder=prompt_encoder, template=template, aligner=auxiliary.aligner
        )
        self.info = _build_model_info(
            checkpoint, max_sequences, has_aligner=auxiliary.aligner is not None
        )
        self.recognizer = AutoregressiveRecognizer(
            adapter=adapter,
            decoder=decoder,
            tokenizer=tokenizer,
            max_tokens_per_second=config.max_tokens_per_second,
            initial_tokens_per_second=INITIAL_TOKENS_PER_SECOND,
        )
        self.redecoder = Redecoder(
            self.recognizer,
            context=context,
            vad=auxiliary.vad,
            decode_fallback=config.decode_fallback,
            language_detector=self.recognizer,
            text_identifier=TextLanguageIdentifier(LANGUAGE_NAMES),
        )

    def open_stream(
        self, options: DecodeOptions, listener: StreamListener, is_live: bool
    ) -> Stream:
        return self.redecoder.open_stream(options, listener, is_live)

    @staticmethod
    def load_reference(checkpoint: Checkpoint, torch_device: torch.device) -> ReferenceFunction:
        model = load_transformers_model(checkpoint, dtype=torch.float32).to(torch_device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.directory)
        extractor = transformers.Qwen3ASRFeatureExtractor(model.config.audio_config.num_mel_bins)
        processor = transformers.Qwen3ASRProcessor(extractor, tokenizer)

        def transcribe_audio(
            audio: np.ndarray, options: DecodeOptions, chunk_ms: int | None
        ) -> str:
            prompt = render_chat_template(checkpoint, tokenizer, options.context)
            prompt += format_header(options.language)
            inputs = processor(text=[prompt], audio=[audio]).to(torch_device)
            output = model.generate(
                **inputs,
                do_sample=False,
                max_new_tokens=MAX_TEXT_TOKENS,
                eos_token_id=tokenizer.encode(EOS_TOKENS),
            )
            output_tokens = output[0, inputs.input_ids.shape[1] :]
            return processor.decode(output_tokens, return_format="transcription_only")

        return transcribe_audio


def _build_model_info(
    checkpoint: Checkpoint, max_sequences: int, *, has_aligner: bool
) -> ModelInfo:
    language_names = {code: name.lower() for code, name in LANGUAGE_NAMES.items()}
    codes_by_name = {name: code for code, name in language_names.items()}
    return ModelInfo(
        name=checkpoint.name,
        language_aliases=build_language_aliases(LANGUAGE_NAMES) | codes_by_name,
        language_names=language_names,
        max_concurrent_file_chunks=max_sequences,
        chunk_ms=PARTIAL_DECODE_INTERVAL_MS,
        has_word_timestamps=has_aligner,
    )
