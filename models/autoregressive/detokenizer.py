"""Converts generated tokens to words, and records which tokens each word spans."""

from dataclasses import dataclass

from msgspec import Struct

from models.autoregressive.decoder import GenerationResult
from models.loading.tokenizer import Tokenizer
from models.redecoding.hallucination_checks import trim_trailing_loop
from models.text.words import WordBuilder, has_alphanumeric
from models.types import Word


class TokenSpan(Struct, kw_only=True, gc=False):
    """A half-open range of indices into the generated tokens."""

    start_index: int
    stop_index: int


@dataclass(frozen=True, kw_only=True)
class DetokenizedOutput:
    words: list[Word]
    token_spans: list[TokenSpan]  # one per word; like its times, it excludes trailing punctuation


def detokenize_output(
    result: GenerationResult, tokenizer: Tokenizer, *, start_index: int, duration_seconds: float
) -> DetokenizedOutput:
    """Return the words from token `start_index` on, each lasting from 0 to `duration_seconds`.

    If `result` was truncated, a repetition loop at its end is dropped.
    """
    tokens = result.tokens if result.is_complete else trim_trailing_loop(result.tokens)
    builder = WordBuilder()
    words = builder.words
    spans: list[TokenSpan] = []
    text_token_indices: list[int] = []  # control tokens have no bytes, and are in no word
    for index in range(start_index, len(tokens)):
        token_bytes = tokenizer.get_token_bytes(tokens[index])
        if not token_bytes:
            continue
        text_token_indices.append(index)
        text = builder.add(
            tokens[index], token_bytes, result.logprobs[index], 0.0, duration_seconds
        )
        if len(words) > len(spans):  # a new word, whose first character may span several tokens
            first_index = text_token_indices[-len(words[-1].tokens)]
            spans.append(TokenSpan(start_index=first_index, stop_index=index + 1))
        elif has_alphanumeric(text):
            spans[-1].stop_index = index + 1
    if words and words[-1].text.isspace():  # any other whitespace joins the word that follows it
        del words[-1], spans[-1]
    return DetokenizedOutput(words=words, token_spans=spans)
