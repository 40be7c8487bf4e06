"""Finds the tokens of a delta, for clients that ask for their log probabilities."""

from collections.abc import Sequence

from models.types import Token, Word

UTF8_CONTINUATION_BYTES = range(0x80, 0xC0)


def find_delta_tokens(words: Sequence[Word], text: str, partial_text: str) -> list[Token]:
    """Return the tokens of `text`, given `words` that end with `text` and then `partial_text`.

    A delta may end inside a word, such as before its punctuation. A token then belongs to the delta
    that holds its first character. Spaces are not counted, because streams add and remove them.
    """
    # Each offset is a number of characters before the end of `words`.
    stop_offset = _count_characters(partial_text)
    start_offset = stop_offset + _count_characters(text)
    tokens, word_end_offset = [], 0
    for word in reversed(words):
        if word_end_offset >= start_offset:
            break
        word_length, suffix = _count_characters(word.text), b""
        for token in reversed(word.tokens):
            suffix = token.token_bytes + suffix
            suffix_length = _count_characters(suffix.decode(errors="ignore"))
            suffix_length += suffix[0] in UTF8_CONTINUATION_BYTES  # it starts inside a character
            if stop_offset < word_end_offset + min(suffix_length, word_length) <= start_offset:
                tokens.append(token)
        word_end_offset += word_length
    return tokens[::-1]


def _count_characters(text: str) -> int:
    return sum(map(len, text.split()))
