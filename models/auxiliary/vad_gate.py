"""Suppresses the text of a streaming model until the VAD has detected speech.

The VAD runs in parallel with the model, and stops at the first speech. It detects a word before
the model emits it, so the gate adds no latency.
"""

from collections.abc import Callable, Sequence

from models.auxiliary.vad import MIN_SPEECH_WINDOWS, Vad, VadStream, has_min_speech
from models.stream import Stream, StreamListener
from models.types import DecodeOptions, Token, Transcript


class SpeechGate(Stream):
    """Wraps the stream that `open_inner` returns. Without speech, its transcript is empty."""

    def __init__(
        self,
        vad: Vad,
        open_inner: Callable[[StreamListener], Stream],
        options: DecodeOptions,
        listener: StreamListener,
        is_live: bool,
    ) -> None:
        super().__init__(options, listener, is_live)
        self._has_speech = False
        self._recent_probabilities: list[float] = []
        self._withheld_text = ""
        self._withheld_tokens: list[Token] = []
        self._withheld_consumed_samples = 0
        self._final: Transcript | None = None
        self._inner = open_inner(self)
        self.lease.add_cleanup(self._inner.close)
        self._vad_stream = VadStream(vad, self, self.traffic_class)
        self.lease.add_cleanup(self._vad_stream.close)

    @property
    def backlog_samples(self) -> int:
        return self._inner.backlog_samples

    def feed(self, pcm: bytes | bytearray, is_last: bool = False) -> None:
        self._inner.feed(pcm, is_last)
        self._vad_stream.feed(pcm)

    def set_keywords(self, keywords: tuple[str, ...]) -> None:
        self._inner.set_keywords(keywords)

    def on_vad_output(self, probabilities: list[float]) -> None:
        self._recent_probabilities = (
            self._recent_probabilities[-MIN_SPEECH_WINDOWS:] + probabilities
        )
        if has_min_speech(self._recent_probabilities):
            self._open_gate()
        self._complete_if_decided()

    def on_text(
        self, text: str, consumed_samples: int, partial_text: str = "", tokens: Sequence[Token] = ()
    ) -> None:
        if self._has_speech:
            self.listener.on_text(text, consumed_samples, partial_text, tokens)
        else:
            self._withheld_text += text
            self._withheld_tokens += tokens
            self._withheld_consumed_samples = consumed_samples

    def on_final(self, transcript: Transcript) -> None:
        self._final = transcript
        self._complete_if_decided()

    def on_error(self, error: Exception) -> None:
        self.fail(error)

    def _open_gate(self) -> None:
        self._has_speech = True
        self.feed = self._inner.feed  # type: ignore[method-assign]  # saves a call per frame
        self._vad_stream.close()
        if self._withheld_text:
            self.listener.on_text(
                self._withheld_text, self._withheld_consumed_samples, tokens=self._withheld_tokens
            )

    def _complete_if_decided(self) -> None:
        if self._final is None:
            return
        if self._has_speech:
            self.complete(self._final)
        elif not self._vad_stream.pending_window_count:
            self.complete(Transcript())
