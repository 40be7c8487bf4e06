"""Qwen3-ASR's chat template, and the header `language NAME<asr_text>` that starts its output."""

from typing import Any

import transformers
from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

from models.autoregressive.recognizer import OutputHeader
from models.loading.checkpoint import Checkpoint, CheckpointError
from models.loading.tokenizer import HuggingFaceTokenizer
from models.types import DecodeOptions

LANGUAGE_NAMES: dict[str, str] = dict(LANGUAGE_CODE_TO_NAME)
HEADER_END_TOKEN = "<asr_text>"
EOS_TOKENS = "<|im_end|><|endoftext|>"
MAX_CONTEXT_TOKENS = 2048
_CONTEXT_PLACEHOLDER = "\0"


def render_chat_template(checkpoint: Checkpoint, transformers_tokenizer: Any, context: str) -> str:
    """Return the prompt text, with `context` as the system message and one audio token."""
    processor_config, _ = transformers.ProcessorMixin.get_processor_dict(checkpoint.directory)
    chat_template = processor_config.get("chat_template")
    if not (chat_template or transformers_tokenizer.chat_template):
        raise CheckpointError(f"{checkpoint.name} has no chat template")
    messages = [
        {"role": "system", "content": [{"type": "text", "text": context}]},
        {"role": "user", "content": [{"type": "audio", "audio": ""}]},
    ]
    return transformers_tokenizer.apply_chat_template(
        messages, chat_template=chat_template, tokenize=False, add_generation_prompt=True
    )


def format_header(language: str | None) -> str:
    """Return the header that forces `language` when it ends the prompt, or "" for None."""
    return f"language {LANGUAGE_NAMES[language]}{HEADER_END_TOKEN}" if language else ""


class PromptTemplate:
    """The chat template, rendered and tokenized once, and split at the context and the audio."""

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: HuggingFaceTokenizer, audio_token_id: int
    ) -> None:
        text = render_chat_template(checkpoint, tokenizer.tokenizer, _CONTEXT_PLACEHOLDER)
        before_context, _, after_context = text.partition(_CONTEXT_PLACEHOLDER)
        audio_token = tokenizer.tokenizer.convert_ids_to_tokens(audio_token_id)
        before_audio, _, after_audio = after_context.partition(audio_token)
        self._tokenizer = tokenizer
        self._before_context = tokenizer.encode_with_control_tokens(before_context)
        self._before_audio = tokenizer.encode_with_control_tokens(before_audio)
        self._suffixes = {
            language: tokenizer.encode_with_control_tokens(after_audio + format_header(language))
            for language in (None, *LANGUAGE_NAMES)
        }
        self._header_end_id = tokenizer.get_token_id(HEADER_END_TOKEN)
        self._languages_by_header = {
            f"language {name}".encode(): code for code, name in LANGUAGE_NAMES.items()
        }

    def build_prefix(self, options: DecodeOptions) -> list[int]:
        """Return the tokens before the audio, which include the keywords and the prompt."""
        context_tokens = self._tokenizer.encode(options.context) if options.context else []
        return [*self._before_context, *context_tokens[-MAX_CONTEXT_TOKENS:], *self._before_audio]

    def get_suffix(self, language: str | None) -> list[int]:
        """Return the tokens after the audio, which include the header if `language` is given."""
        return self._suffixes[language]

    def parse_header(self, output_tokens: list[int]) -> OutputHeader:
        """Parse the start of an output, whose header may be truncated or missing."""
        end_id = self._header_end_id
        token_count = (
            output_tokens.index(end_id) + 1 if end_id in output_tokens else len(output_tokens)
        )
        header = b"".join(map(self._tokenizer.get_token_bytes, output_tokens[:token_count])).strip()
        if end_id in output_tokens or header.startswith(b"language"):
            language = self._languages_by_header.get(header)
            return OutputHeader(language=language, token_count=token_count)
        return OutputHeader(language=None)
