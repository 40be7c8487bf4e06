"""One turn of a live session."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from models.batching.isolation import fail_request
from models.interface import Model
from models.stream import Stream, StreamListener
from models.types import SAMPLE_BYTES, SAMPLE_RATE, DecodeOptions
from server.engine.script_conversion import add_script_conversion
from server.ipc.messages import ChannelError

# With the default turn detection, this joins turns across a pause of about a second.
MAX_CONTEXT_GAP_SAMPLES = SAMPLE_RATE // 4


class TurnContext(NamedTuple):
    """The end of a turn, which a model may use for the next one."""

    samples: np.ndarray
    end_position: int
    model: Model
    language: str | None  # as requested


class Turn:
    """Buffers its audio until `start_stream` is called, and then feeds the stream directly.

    An exception in the stream goes to its listener's `on_error`. A failed turn discards its audio.
    """

    def __init__(
        self, *, index: int, start_position: int, model: Model, options: DecodeOptions
    ) -> None:
        self.index = index
        self.start_position = start_position
        self.end_position: int | None = None
        self.ends_at_pause = False  # a commit may end a turn inside a word
        self.stream: Stream | None = None
        self.error: ChannelError | None = None
        self._model = model
        self._options = options
        self._buffer = bytearray()

    @property
    def backlog_samples(self) -> int:
        return self.stream.backlog_samples if self.stream else len(self._buffer) // SAMPLE_BYTES

    def start_stream(self, listener: StreamListener, context: TurnContext | None) -> None:
        """Open the stream, and give it `context` if this turn continues that one."""
        listener = add_script_conversion(listener, self._options)
        pcm, self._buffer = self._buffer, bytearray()
        try:
            stream = self._model.open_stream(self._options, listener, is_live=True)
        except Exception as error:
            fail_request(listener.on_error, error)
            return
        if self.error is None:  # a stream can fail while it opens
            self.stream = stream
            if context and self._continues_context(context):
                stream.preceding_samples = context.samples
            self.feed(pcm, is_last=self.end_position is not None)

    def feed(self, pcm: bytes | bytearray, is_last: bool = False) -> None:
        if stream := self.stream:
            try:
                stream.feed(pcm, is_last)
            except Exception as error:
                fail_request(stream.fail, error)
        elif self.error is None:
            self._buffer += pcm

    def get_context(self) -> TurnContext | None:
        """Return what this completed turn offers to the next one."""
        samples = self.stream.trailing_samples if self.stream else None
        if samples is None or self.end_position is None or not self.ends_at_pause:
            return None
        return TurnContext(samples, self.end_position, self._model, self._options.language)

    def set_keywords(self, keywords: tuple[str, ...]) -> None:
        if keywords != self._options.keywords:
            self._options = replace(self._options, keywords=keywords)
            if self.stream:
                self.stream.set_keywords(keywords)

    def fail(self, error: ChannelError) -> None:
        """Release the stream, and keep `error` to report it once the turn has ended."""
        self.close()
        self.stream, self.error = None, error

    def close(self) -> None:
        if self.stream:
            self.stream.close()

    def _continues_context(self, context: TurnContext) -> bool:
        return (
            self.start_position - context.end_position <= MAX_CONTEXT_GAP_SAMPLES
            and context.model is self._model
            and context.language == self._options.language
        )
