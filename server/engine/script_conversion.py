"""Applies `DecodeOptions.chinese_script` to the output of any model's stream."""

from collections.abc import Sequence

from msgspec.structs import replace

from models.stream import StreamListener
from models.text.chinese_script import (
    convert_text,
    count_trailing_han,
    rewrite_tokens,
    rewrite_words,
)
from models.text.delta_tokens import find_delta_tokens
from models.types import ChineseScript, DecodeOptions, Token, Transcript, Word, join_words

# A character's conversion depends on its phrase: 发 is 發 in 发展 and 髮 in 发型.
LOOKAHEAD_CHARACTERS = 2
LEFT_CONTEXT_CHARACTERS = 32


def add_script_conversion(listener: StreamListener, options: DecodeOptions) -> StreamListener:
    """Return the listener for a stream with `options`: `listener` itself if no script is set."""
    if options.chinese_script is None:
        return listener
    return _ConvertingListener(listener, options.chinese_script)


class _ConvertingListener:
    """Withholds a Han character until `LOOKAHEAD_CHARACTERS` follow it or its clause ends."""

    def __init__(self, listener: StreamListener, script: ChineseScript) -> None:
        self._listener = listener
        self._script = script
        self._source_text = ""  # the stream's deltas
        self._emitted_text = ""  # the conversion of a prefix of `_source_text`
        self._consumed_samples = 0
        self._pending_tokens: list[Token] = []  # of the withheld text

    def on_text(
        self, text: str, consumed_samples: int, partial_text: str = "", tokens: Sequence[Token] = ()
    ) -> None:
        self._source_text += text
        self._pending_tokens += tokens
        self._consumed_samples = consumed_samples
        converted = self._convert_pending_text(partial_text)
        unstable_count = min(count_trailing_han(converted), LOOKAHEAD_CHARACTERS)
        stop_index = len(converted) - max(len(partial_text), unstable_count)
        self._emit_text(converted[:stop_index], converted[stop_index:])

    def on_final(self, transcript: Transcript) -> None:
        source_text = join_words(transcript.words)
        text = convert_text(source_text, self._script)
        if source_text.startswith(self._source_text):
            # Deltas cannot be retracted, so the final text keeps their characters.
            self._emit_text(text[len(self._emitted_text) : len(self._source_text)])
            text = self._emitted_text + text[len(self._emitted_text) :]
        else:
            self._emit_text(self._convert_pending_text())
        self._listener.on_final(replace(transcript, words=rewrite_words(transcript.words, text)))

    def on_error(self, error: Exception) -> None:
        self._listener.on_error(error)

    def _convert_pending_text(self, partial_text: str = "") -> str:
        """Return the conversion of the source text that was not emitted, and of `partial_text`."""
        context_length = min(len(self._emitted_text), LEFT_CONTEXT_CHARACTERS)
        source_text = self._source_text[len(self._emitted_text) - context_length :]
        return convert_text(source_text + partial_text, self._script)[context_length:]

    def _emit_text(self, text: str, partial_text: str = "") -> None:
        if text:
            tokens = self._pop_tokens(text) if self._pending_tokens else []
            self._emitted_text += text
            self._listener.on_text(text, self._consumed_samples, partial_text, tokens)

    def _pop_tokens(self, text: str) -> list[Token]:
        """Remove and return the converted tokens of the next delta, `text`."""
        source_text = self._source_text[len(self._emitted_text) :]
        withheld_text = source_text[len(text) :]
        tokens = rewrite_tokens(self._pending_tokens, source_text, text + withheld_text)
        withheld_tokens = find_delta_tokens([Word(source_text, 0, 0, tokens)], withheld_text, "")
        token_count = len(tokens) - len(withheld_tokens)
        self._pending_tokens = tokens[token_count:]
        return tokens[:token_count]
