"""Converts Chinese to Simplified or Traditional characters. Only engines import this module."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from opencc import OpenCC

from models.types import ChineseScript, Token, Word

_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_KANA = "\u3040-\u30ff"
_CLAUSE = re.compile(f"[{_HAN}{_KANA}]+")
_KANA_CHARACTER = re.compile(f"[{_KANA}]")
_TRAILING_HAN = re.compile(f"[{_HAN}]*\\Z")


def _load_converter(config: str) -> OpenCC:
    return OpenCC(config, include_tofu_risk_dictionaries=False)  # omits glyphs that few fonts have


# Loaded at import, because loading on first use would stall every stream of the engine.
_TO_SIMPLIFIED = _load_converter("t2s")
_FROM_SIMPLIFIED = {
    ChineseScript.TAIWAN: _load_converter("s2tw"),
    ChineseScript.HONG_KONG: _load_converter("s2hk"),
}


def convert_text(text: str, script: ChineseScript) -> str:
    """Return `text` in `script`, with the same length. A clause with kana is left as Japanese."""
    return _CLAUSE.sub(lambda match: _convert_clause(match[0], script), text)


def count_trailing_han(text: str) -> int:
    """Return the number of consecutive Han characters at the end of `text`."""
    match = _TRAILING_HAN.search(text)
    return len(match[0]) if match else 0


def rewrite_words(words: Sequence[Word], text: str) -> list[Word]:
    """Return `words` with the characters of `text`, which is as long as their joined text."""
    offsets = accumulate((len(word.text) for word in words), initial=0)
    return [
        _rewrite_word(word, text[start:stop])
        for word, (start, stop) in zip(words, pairwise(offsets))
    ]


def rewrite_tokens(tokens: Sequence[Token], source_text: str, text: str) -> list[Token]:
    """Replace `source_text` with `text` in the bytes of `tokens`, which keep their offsets."""
    data = b"".join(token.token_bytes for token in tokens)
    data = data.replace(source_text.strip().encode(), text.strip().encode())
    starts = accumulate((len(token.token_bytes) for token in tokens[:-1]), initial=0)
    return [
        Token(token.id, data[start:stop], token.logprob)
        for token, (start, stop) in zip(tokens, pairwise([*starts, len(data)]))
    ]


def _convert_clause(clause: str, script: ChineseScript) -> str:
    if _KANA_CHARACTER.search(clause):
        return clause
    # Models mix the scripts, and OpenCC's phrase tables match only text that is in one.
    converted = _TO_SIMPLIFIED.convert(clause)
    if script in _FROM_SIMPLIFIED:
        converted = _FROM_SIMPLIFIED[script].convert(converted)
    return converted if len(converted) == len(clause) else clause


def _rewrite_word(word: Word, text: str) -> Word:
    if text == word.text:
        return word
    return Word(text, word.start, word.end, rewrite_tokens(word.tokens, word.text, text))
