"""Encodes a client's keywords as a row of the pool's `keywords`, and uploads it."""

import unicodedata
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from cuda_cache.arena import ROWS, Pool, TensorSpec
from cuda_cache.memory import MemoryScope
from cuda_cache.stage import Stage, make_int_spec
from models.conformer.heads.automaton import WHOLE_KEYWORD_LEVEL, KeywordAutomaton, TextSpan
from models.conformer.heads.layout import MAX_KEYWORD_ENTRIES, PERSISTENT_ROWS, ROOT_STATE, StateRow
from models.loading.tokenizer import Tokenizer
from models.text.words import is_unspaced
from models.types import DecodeOptions

MAX_KEYWORD_CHARACTERS = 14_000  # per stream; this fits even with one token per character
# How much of a list is matched in every spelling. This bounds the time that the engine is blocked.
MAX_EXPANDED_BYTES = 2048
KEYWORD_BLOCK_ENTRIES = 512  # the unit in which a row is uploaded
_ASCII_PUNCTUATION = str.maketrans("‘’ʼ“”‐‑–", "'''\"\"---")


class TokenizedKeyword(NamedTuple):
    text: bytes  # case-folded UTF-8, with a leading space if the script has spaces
    spans: list[TextSpan]  # one for each of the tokenizer's tokens


def _fold_case(text: bytes) -> bytes:
    """Case-fold UTF-8 `text`, which may be a part of a character."""
    return text.decode(errors="surrogateescape").casefold().encode(errors="surrogateescape")


class KeywordTokenizer:
    """Finds the token sequences that spell each keyword, among tokens below `token_count`."""

    def __init__(self, tokenizer: Tokenizer, token_count: int) -> None:
        self._tokenizer = tokenizer
        # Every prefix of a token's text is a key, so that a search can stop at the first miss.
        self._tokens_by_text: dict[bytes, list[int]] = {}
        for token in range(token_count):
            if text := _fold_case(tokenizer.get_token_bytes(token)):
                for end in range(1, len(text) + 1):
                    self._tokens_by_text.setdefault(text[:end], [])
                self._tokens_by_text[text].append(token)
        # Every turn of a session has the same options. An entry is freed along with its key.
        self.cache: WeakKeyDictionary[DecodeOptions, np.ndarray] = WeakKeyDictionary()

    def encode_blocks(self, options: DecodeOptions) -> np.ndarray:
        """Return the row for `options.keywords`, as int32 [blocks, KEYWORD_BLOCK_ENTRIES]."""
        if (blocks := self.cache.get(options)) is None:
            row = self._encode_row(options.keywords)
            padding = np.zeros(-len(row) % KEYWORD_BLOCK_ENTRIES, np.int32)
            blocks = np.concatenate([row, padding]).reshape(-1, KEYWORD_BLOCK_ENTRIES)
            self.cache[options] = blocks
        return blocks

    def _encode_row(self, keywords: tuple[str, ...]) -> np.ndarray:
        """Add the tokenizer's spelling of every keyword, and every spelling of the first ones.

        A keyword that the tokenizer cannot encode is tried in lower case, then without the symbols
        that the vocabulary lacks, and otherwise skipped.
        """
        texts = dict.fromkeys(" ".join(keyword.split()) for keyword in keywords)
        candidates = (
            self._tokenize_either_case(text)
            or self._tokenize_either_case(self._replace_unknown_symbols(text))
            for text in texts
        )
        tokenized = [keyword for keyword in candidates if keyword]
        # In a list of mostly single tokens, a longer keyword needs their boost on its first token,
        # or they would outscore it when it is spoken.
        mean_token_count = sum(len(keyword.spans) for keyword in tokenized) // max(
            1, len(tokenized)
        )
        min_level = WHOLE_KEYWORD_LEVEL if mean_token_count == 1 else 0
        automaton = KeywordAutomaton()
        for keyword in tokenized:
            automaton.add_edges(keyword.text, keyword.spans, min_level)
        remaining_bytes = MAX_EXPANDED_BYTES
        for keyword in tokenized:
            if (remaining_bytes := remaining_bytes - len(keyword.text)) < 0:
                break
            automaton.add_edges(keyword.text, self._find_spans(keyword.text))
        return automaton.encode_row()

    def _replace_unknown_symbols(self, keyword: str) -> str:
        """Return `keyword` as the model can write it: "AT T" for "AT&T". It is empty for "C++"."""
        text = "".join(
            " " if self._is_unknown_symbol(character) else character
            for character in keyword.translate(_ASCII_PUNCTUATION)
        )
        text = " ".join(text.split())
        return text if len(text) > 1 else ""

    def _is_unknown_symbol(self, character: str) -> bool:
        is_symbol = unicodedata.category(character)[0] in "PS"
        return is_symbol and not self._tokens_by_text.get(character.encode())

    def _tokenize_either_case(self, keyword: str) -> TokenizedKeyword | None:
        return self._tokenize(keyword) or self._tokenize(keyword.lower())

    def _tokenize(self, keyword: str) -> TokenizedKeyword | None:
        """Return None if `keyword` has no text, or has an unknown token or a control token."""
        tokens = self._tokenizer.encode(keyword)
        pieces = [_fold_case(self._tokenizer.get_token_bytes(token)) for token in tokens]
        if not (all(pieces) and b"".join(pieces).strip()):
            return None
        text, spans = b"", []
        for token, piece in zip(tokens, pieces):
            start = len(text)
            # In a script without spaces, no space precedes a word within a sentence.
            text += piece.lstrip() if start == 0 and is_unspaced(keyword[0]) else piece
            if text:
                # Only the first token has other cases here, so that the longest list still fits.
                variants = self._tokens_by_text.get(piece, []) if start == 0 else [token]
                spans.append((start, len(text), variants))
        return TokenizedKeyword(text, spans)

    def _find_spans(self, text: bytes) -> Iterator[TextSpan]:
        """Yield every span of `text` that a token spells, in any case."""
        for start in range(len(text)):
            for end in range(start + 1, len(text) + 1):
                if (tokens := self._tokens_by_text.get(text[start:end])) is None:
                    break
                if tokens:
                    yield start, end, tokens


def add_keyword_stage(memory: MemoryScope, name: str, pool: Pool) -> Stage:
    """Add the stage that stores the output of `encode_blocks` at the `make_keyword_rows`."""

    def store_blocks(blocks: Tensor, rows: Tensor) -> None:
        slot, block_index = rows.unbind(1)
        pool["keywords"].unflatten(1, (-1, KEYWORD_BLOCK_ENTRIES))[slot, block_index] = blocks
        # A state of the previous automaton is not valid in the new one.
        keyword_states = pool["decode_state"][StateRow.KEYWORD_STATE - PERSISTENT_ROWS.start]
        keyword_states.index_fill_(0, slot, ROOT_STATE)

    input_specs = [TensorSpec((ROWS, KEYWORD_BLOCK_ENTRIES), torch.int32), make_int_spec(2)]
    max_block_count = MAX_KEYWORD_ENTRIES // KEYWORD_BLOCK_ENTRIES
    return memory.add_stage(name, store_blocks, input_specs, [max_block_count])


def make_keyword_rows(slot: int, block_count: int) -> np.ndarray:
    return np.array([(slot, block_index) for block_index in range(block_count)])
