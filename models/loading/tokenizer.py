"""A checkpoint's tokenizer, which decodes each token to bytes so that text can stream."""

import re
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path

from sentencepiece import SentencePieceProcessor
from tokenizers.decoders import ByteLevel
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_BY_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
LANGUAGE_TAG = re.compile(r"<([a-z]{2,3})-[A-Za-z]{2}>")


class Tokenizer(ABC):
    def __init__(
        self,
        control_token_ids: set[int],
        unknown_id: int | None = None,
        is_byte_level: bool = False,
    ) -> None:
        self.unknown_id = unknown_id
        self._control_token_ids = control_token_ids
        self._is_byte_level = is_byte_level
        # Cached per instance, because both are called for every emitted token.
        self.get_token_bytes = cache(self._get_token_bytes)
        self.get_language = cache(self._get_language)

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Tokenize a client's `text`. Text that looks like a control token stays plain text."""

    @abstractmethod
    def get_token_id(self, token: str) -> int | None:
        """Return the id of the vocabulary's entry `token`, or None if it has none."""

    @abstractmethod
    def _get_token_string(self, token_id: int) -> str | None:
        """Return the vocabulary's entry for `token_id`, or None if it has none."""

    def _get_token_bytes(self, token_id: int) -> bytes:
        """Return the UTF-8 bytes of a token. Control tokens and language tags have none."""
        token = self._get_token_string(token_id)
        if token is None or token_id in self._control_token_ids or self.get_language(token_id):
            return b""
        if self._is_byte_level:
            return bytes(_BYTE_BY_CHARACTER[character] for character in token)
        if match := _BYTE_FALLBACK_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace("▁", " ").encode()

    def _get_language(self, token_id: int) -> str | None:
        """Return `en` for a language tag such as `<en-US>`, and None for any other token."""
        match = LANGUAGE_TAG.fullmatch((self._get_token_string(token_id) or "").lstrip("▁"))
        return match[1] if match else None


class HuggingFaceTokenizer(Tokenizer):
    """The tokenizer of a checkpoint `directory` in the transformers layout."""

    def __init__(self, directory: Path) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(directory)
        self._backend = backend = self.tokenizer.backend_tokenizer
        # `special` is not set on every control token, and Parakeet's digits are added tokens too.
        control_token_ids = {
            token_id
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.special or token.content.startswith("<")
        }
        super().__init__(
            control_token_ids, self.tokenizer.unk_token_id, isinstance(backend.decoder, ByteLevel)
        )

    def get_token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def encode_with_control_tokens(self, text: str) -> list[int]:
        """Tokenize a trusted template, in which control tokens are recognised."""
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode(self, text: str) -> list[int]:
        if self._backend.normalizer:
            text = self._backend.normalizer.normalize_str(text)
        words = self._backend.pre_tokenizer.pre_tokenize_str(text)
        return [token.id for word, _ in words for token in self._backend.model.tokenize(word)]

    def _get_token_string(self, token_id: int) -> str | None:
        return self._backend.id_to_token(token_id)


class SentencePieceTokenizer(Tokenizer):
    """A serialised SentencePiece model, as a `.nemo` file stores it."""

    def __init__(self, model_proto: bytes) -> None:
        self._processor = processor = SentencePieceProcessor(model_proto=model_proto)
        self.size: int = processor.vocab_size()
        super().__init__(
            {i for i in range(self.size) if processor.is_control(i) or processor.is_unknown(i)},
            processor.unk_id(),
        )

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def get_token_id(self, token: str) -> int | None:
        token_id = self._processor.piece_to_id(token)
        return None if self._processor.is_unknown(token_id) else token_id

    def _get_token_string(self, token_id: int) -> str | None:
        return self._processor.id_to_piece(token_id)
