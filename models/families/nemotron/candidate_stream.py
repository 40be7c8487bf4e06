"""Restricts the language of a file chunk to `DecodeOptions.candidate_languages`.

The model's `auto` prompt cannot be restricted, and it names the language only after the text. So a
chunk that it tags with another language is transcribed again with each candidate's prompt.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from msgspec.structs import replace

from models.stream import Stream, StreamListener
from models.text.languages import get_iso_code
from models.types import SAMPLE_BYTES, DecodeOptions, Token, Transcript

MAX_FORCED_PASSES = 4  # for one chunk; later candidates can only be detected


class CandidateLanguageStream(Stream):
    """Wraps the file streams that `open_inner` returns, and runs one of them at a time."""

    def __init__(
        self,
        open_inner: Callable[[DecodeOptions, StreamListener], Stream],
        options: DecodeOptions,
        listener: StreamListener,
    ) -> None:
        super().__init__(options, listener, is_live=False)
        self._open_inner = open_inner
        self._audio = bytearray()
        self._remaining_locales = list(options.candidate_languages[:MAX_FORCED_PASSES])
        self._forced_transcripts: list[Transcript] = []
        self._inner = open_inner(options, self)
        self.lease.add_cleanup(lambda: self._inner.close())

    @property
    def backlog_samples(self) -> int:
        return len(self._audio) // SAMPLE_BYTES

    def feed(self, pcm: bytes | bytearray, is_last: bool = False) -> None:
        self._audio += pcm
        self._inner.feed(pcm, is_last)

    def on_text(
        self, text: str, consumed_samples: int, partial_text: str = "", tokens: Sequence[Token] = ()
    ) -> None:
        """A file stream sends no text before its final transcript."""

    def on_final(self, transcript: Transcript) -> None:
        if self._inner.options.language:
            self._forced_transcripts.append(transcript)
        elif set(transcript.languages) <= set(map(get_iso_code, self.options.candidate_languages)):
            self.complete(transcript)
            return
        if not self._remaining_locales:
            self.complete(max(self._forced_transcripts, key=_compute_mean_logprob))
            return
        options = replace(self.options, language=self._remaining_locales.pop(0))
        self._inner = self._open_inner(options, self)
        self._inner.feed(self._audio, is_last=True)

    def on_error(self, error: Exception) -> None:
        self.fail(error)


def _compute_mean_logprob(transcript: Transcript) -> float:
    logprobs = [token.logprob for word in transcript.words for token in word.tokens]
    return fmean(logprobs) if logprobs else -math.inf
