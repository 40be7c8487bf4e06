"""Assembles token bytes into words, and joins words into running text."""

import codecs
import re
import unicodedata
from collections.abc import Sequence

from msgspec.structs import replace

from models.types import Token, Transcript, Word, join_words

# Scripts without spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han.
_UNSPACED_CHARACTER = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef"
    "\U00020000-\U0003ffff]"
)


def is_unspaced(character: str) -> bool:
    """Return whether `character` belongs to a script that has no spaces between words."""
    return _UNSPACED_CHARACTER.match(character) is not None


def has_alphanumeric(text: str) -> bool:
    return any(map(str.isalnum, text))


def normalize_text(text: str) -> str:
    """Case-fold `text` and keep only letters, marks and numbers, for comparing words."""
    return "".join(char for char in text.casefold() if unicodedata.category(char)[0] in "LMN")


def starts_word(previous_text: str, text: str) -> bool:
    """Return whether `text` starts a new word after the word `previous_text`."""
    if previous_text.isspace():  # a space that is its own token belongs to the following word
        return False
    first, last = text[0], previous_text[-1]
    if first.isspace():
        return True
    if not (is_unspaced(first) or is_unspaced(last)):
        return False
    if _is_opening_punctuation(last) and not has_alphanumeric(previous_text):
        return False
    return first.isalnum() or _is_opening_punctuation(first)


def _is_opening_punctuation(character: str) -> bool:
    return unicodedata.category(character) in ("Ps", "Pi")


class WordBuilder:
    """Builds `words` incrementally. A character that spans tokens appears once it is complete."""

    __slots__ = ("_pending_bytes", "_pending_start", "_pending_tokens", "words")

    def __init__(self) -> None:
        self.words: list[Word] = []
        self._pending_bytes = b""  # an incomplete UTF-8 sequence
        self._pending_tokens: list[Token] = []  # those that have not produced a character yet
        self._pending_start = 0.0

    def add(
        self, token_id: int, token_bytes: bytes, logprob: float, start: float, end: float
    ) -> str:
        """Append a token that lasts from `start` to `end` seconds, and return the new text."""
        if not token_bytes:
            return ""
        if not self._pending_tokens:
            self._pending_start = start
        self._pending_tokens.append(Token(token_id, token_bytes, logprob))
        data = self._pending_bytes + token_bytes
        text, decoded_byte_count = codecs.utf_8_decode(data, "ignore")
        self._pending_bytes = data[decoded_byte_count:]
        if text:
            self._append_fragment(Word(text, self._pending_start, end, self._pending_tokens))
            self._pending_tokens = []
        return text

    def _append_fragment(self, fragment: Word) -> None:
        if not self.words or starts_word(self.words[-1].text, fragment.text):
            self.words.append(fragment)
            return
        word = self.words[-1]
        word.text += fragment.text
        word.tokens += fragment.tokens
        if has_alphanumeric(fragment.text):  # punctuation is often emitted long after the speech
            word.end = fragment.end


def offset_and_respace_words(
    previous_text: str, words: Sequence[Word], offset_seconds: float = 0.0
) -> list[Word]:
    """Shift `words` by `offset_seconds`, and space the first one to follow `previous_text`."""
    result = [word for word in words if not word.text.isspace()]
    if offset_seconds:
        result = [
            Word(word.text, word.start + offset_seconds, word.end + offset_seconds, word.tokens)
            for word in result
        ]
    if result:
        text = result[0].text.lstrip()
        if previous_text and not (is_unspaced(previous_text[-1]) and is_unspaced(text[0])):
            text = " " + text
        result[0] = replace(result[0], text=text)
    return result


def insert_transcript(
    transcript: Transcript, index: int, part: Transcript, offset_seconds: float
) -> None:
    """Insert the words of `part`, which starts at `offset_seconds`, before word `index`."""
    if not part.words:
        return
    if not transcript.words:
        transcript.no_speech_prob = part.no_speech_prob
    before, after = transcript.words[:index], transcript.words[index:]
    inserted = offset_and_respace_words(join_words(before), part.words, offset_seconds)
    transcript.words = before + inserted + offset_and_respace_words(join_words(inserted), after)
    transcript.add_languages(part.languages)
    transcript.has_word_timestamps &= part.has_word_timestamps
