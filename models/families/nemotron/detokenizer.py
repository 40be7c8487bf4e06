"""Converts Nemotron's tokens to words, without its language tags and redundant spaces."""

from typing import NamedTuple

import regex

from models.loading.tokenizer import LANGUAGE_TAG, Tokenizer
from models.text.words import WordBuilder, is_unspaced

# Chinese and Japanese punctuation includes its own spacing.
_FULL_WIDTH_PUNCTUATION = regex.compile(r"[、。，？！]")
_PARTIAL_TAG = regex.compile(f" ?{LANGUAGE_TAG.pattern}".encode())


class _Piece(NamedTuple):
    """The arguments of `WordBuilder.add`."""

    token_id: int
    token_bytes: bytes
    logprob: float
    start: float
    end: float


class Detokenizer:
    """Builds `words` incrementally, and lists the ISO 639 codes of the tags in `languages`.

    Nemotron 3.5 ends a sentence with a space and a tag, and starts the next with another space.
    It spells out a tag that its vocabulary lacks, and emits `<unk>` for a symbol such as `%`.
    """

    __slots__ = ("_builder", "_separator", "_tag_pieces", "_tokenizer", "languages", "words")

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._builder = WordBuilder()
        self._separator: _Piece | None = None  # a space or `<unk>`, held until text follows it
        self._tag_pieces: list[_Piece] = []  # held while they may be the start of a tag
        self.words = self._builder.words
        self.languages: list[str] = []

    @property
    def has_separator(self) -> bool:
        """Whether a word boundary follows the last word."""
        return self._separator is not None

    def add(self, token_id: int, logprob: float, start: float, end: float) -> str:
        """Append a token that lasts from `start` to `end` seconds, and return the new text."""
        tokenizer = self._tokenizer
        token_bytes = tokenizer.get_token_bytes(token_id)
        if not token_bytes:
            if language := tokenizer.get_language(token_id):
                self.languages.append(language)
            elif token_id == tokenizer.unknown_id and not self._separator:
                self._separator = _Piece(token_id, b" ", logprob, end, end)
            return ""
        if self._tag_pieces or b"<" in token_bytes:
            return self._add_tag_piece(_Piece(token_id, token_bytes, logprob, start, end))
        return self._add_text(token_id, token_bytes, logprob, start, end)

    def _add_tag_piece(self, piece: _Piece) -> str:
        pieces, self._tag_pieces = [*self._tag_pieces, piece], []
        spelling = b"".join(piece.token_bytes for piece in pieces)
        match = _PARTIAL_TAG.fullmatch(spelling, partial=True)
        if not match:
            return "".join([self._add_text(*piece) for piece in pieces])
        if match.partial:
            self._tag_pieces = pieces
        else:
            self.languages.append(match[1].decode())
        return ""

    def _add_text(
        self, token_id: int, token_bytes: bytes, logprob: float, start: float, end: float
    ) -> str:
        if token_bytes == b" ":
            self._separator = _Piece(token_id, token_bytes, logprob, start, end)
            return ""
        text = ""
        if token_bytes.startswith(b" "):
            if not token_bytes.isascii() and self._is_space_redundant(token_bytes[1:]):
                token_bytes = token_bytes[1:]
        elif self._separator and self._is_separator_needed(self._separator, token_bytes):
            text = self._builder.add(*self._separator)
        self._separator = None
        return text + self._builder.add(token_id, token_bytes, logprob, start, end)

    def _is_separator_needed(self, separator: _Piece, next_bytes: bytes) -> bool:
        if separator.token_id != self._tokenizer.unknown_id:
            return next_bytes.isascii() or not self._is_space_redundant(next_bytes)
        first = next_bytes.decode(errors="replace")[0]
        return first.isalnum() and not is_unspaced(first)

    def _is_space_redundant(self, next_bytes: bytes) -> bool:
        """Return whether a space between the last word and `next_bytes` should be omitted."""
        first = next_bytes.decode(errors="replace")[0]
        last = self.words[-1].text[-1] if self.words else ""
        return is_unspaced(first) and bool(_FULL_WIDTH_PUNCTUATION.search(last + first))
