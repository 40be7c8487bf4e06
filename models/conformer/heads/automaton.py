"""Builds the automaton that matches a stream's keywords, in the format that `layout` describes.

A state is a prefix of a keyword's text, and an edge is a token that extends it. Every tokenisation
of a keyword is thus a path. As in Aho-Corasick, a state also has the edges of its fallback state,
which is its longest suffix that starts a keyword, so keywords may overlap.
"""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from models.conformer.heads.layout import (
    LEVEL_SHIFT,
    MAX_BOOST_LEVEL,
    MAX_KEYWORD_ENTRIES,
    STATE_ALIGNMENT,
    STATE_BITS,
)

# The boost ramps up because a short prefix is weak evidence, and greedy decoding cannot backtrack.
LEVELS_PER_CHARACTER = 2  # for each matched character before the token
WHOLE_KEYWORD_LEVEL = 1  # of a token that is a whole keyword
ROOT_PREFIX = b""
# Spaces and UTF-8 continuation bytes are not counted as characters.
_CHARACTER_COUNT_BY_BYTE = bytes(byte != 0x20 and byte >> 6 != 0b10 for byte in range(256))

TextSpan = tuple[int, int, list[int]]  # start, end, and the tokens that spell text[start:end]


def compute_boost_level(matched_before: int, matched_after: int, keyword_length: int) -> int:
    """Return the level of a token that extends a match. All arguments are in characters.

    A keyword's first token is boosted only if it is the whole keyword. A boost for a common
    prefix, such as "An", would change the spelling and the case of other words.
    """
    if matched_before:
        return min(LEVELS_PER_CHARACTER * matched_before, MAX_BOOST_LEVEL)
    return WHOLE_KEYWORD_LEVEL if matched_after == keyword_length else 0


class KeywordAutomaton:
    def __init__(self) -> None:
        # prefix -> token -> (boost level, next prefix)
        self._edges: dict[bytes, dict[int, tuple[int, bytes]]] = {ROOT_PREFIX: {}}
        self._entry_count = STATE_ALIGNMENT

    @property
    def is_full(self) -> bool:
        """Whether the row may have no room for another edge and its next state."""
        return self._entry_count + 2 * STATE_ALIGNMENT > MAX_KEYWORD_ENTRIES

    def add_edges(self, text: bytes, spans: Iterable[TextSpan], min_level: int = 0) -> None:
        """Add edges for the UTF-8 keyword `text`, until full. `spans` are ordered by start."""
        lengths = [0, *accumulate(text.translate(_CHARACTER_COUNT_BY_BYTE))]
        for start, end, tokens in spans:
            if (edges := self._edges.get(text[:start])) is None:
                continue
            level = 0  # for a leading space
            if lengths[end]:
                level = compute_boost_level(lengths[start], lengths[end], lengths[-1])
                level = max(level, min_level)
            edge = (level, text[:end])
            for token in tokens:
                if token in edges:
                    edges[token] = max(edges[token], edge)
                elif self.is_full:
                    return
                else:
                    self._insert_edge(edges, token, edge)

    def encode_row(self) -> np.ndarray:
        """Return the int32 entries of the automaton, which are none if it has no edges."""
        if not self._edges[ROOT_PREFIX]:
            return np.empty(0, np.int32)
        prefixes = sorted(self._edges, key=len)
        sizes = (len(self._edges[prefix]) // STATE_ALIGNMENT + 1 for prefix in prefixes)
        states = dict(zip(prefixes, accumulate(sizes, initial=0)))
        fallbacks = self._find_fallbacks(prefixes)
        row: list[int] = []
        for prefix in prefixes:
            edges = self._edges[prefix]
            row.append(len(edges) << STATE_BITS | states[fallbacks[prefix]])
            for token, (level, next_prefix) in edges.items():
                row.append(level << LEVEL_SHIFT | token << STATE_BITS | states[next_prefix])
            row += [0] * (-len(row) % STATE_ALIGNMENT)
        return np.array(row, np.uint32).view(np.int32)

    def _insert_edge(
        self, edges: dict[int, tuple[int, bytes]], token: int, edge: tuple[int, bytes]
    ) -> None:
        edges[token] = edge
        if len(edges) % STATE_ALIGNMENT == 0:
            self._entry_count += STATE_ALIGNMENT
        _, next_prefix = edge
        if next_prefix not in self._edges:
            self._edges[next_prefix] = {}
            self._entry_count += STATE_ALIGNMENT

    def _find_fallbacks(self, prefixes: list[bytes]) -> dict[bytes, bytes]:
        """Return the fallback of each of `prefixes`, which are in order of length."""
        fallbacks = dict.fromkeys(prefixes, ROOT_PREFIX)
        root_tokens = self._edges[ROOT_PREFIX].keys()
        for prefix in prefixes:
            edges = self._edges[prefix]
            if fallbacks[prefix] == ROOT_PREFIX and root_tokens.isdisjoint(edges.keys()):
                continue  # the usual case: no edge starts another keyword
            for token, (_, next_prefix) in edges.items():
                suffix, edge = prefix, None
                while suffix != ROOT_PREFIX and edge is None:
                    suffix = fallbacks[suffix]
                    edge = self._edges[suffix].get(token)
                if edge is not None:
                    _, next_suffix = edge
                    fallbacks[next_prefix] = max(fallbacks[next_prefix], next_suffix, key=len)
        return fallbacks
