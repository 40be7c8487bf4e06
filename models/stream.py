"""One utterance in a model: audio goes in, and text comes out through a listener."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from cuda_cache.lease import Lease
from models.batching.isolation import fail_request
from models.batching.traffic_class import TrafficClass
from models.types import DecodeOptions, Token, Transcript


class StreamListener(Protocol):
    def on_text(
        self, text: str, consumed_samples: int, partial_text: str = "", tokens: Sequence[Token] = ()
    ) -> None:
        """Receive more confirmed `text`, decoded from the stream's first `consumed_samples`.

        `partial_text` follows `text`, and may still change. `tokens` are those of `text` if
        `DecodeOptions.delta_tokens` is set, and otherwise empty.
        """

    def on_final(self, transcript: Transcript) -> None: ...

    def on_error(self, error: Exception) -> None: ...


class _NullListener:
    def on_text(
        self, text: str, consumed_samples: int, partial_text: str = "", tokens: Sequence[Token] = ()
    ) -> None: ...

    def on_final(self, transcript: Transcript) -> None: ...

    def on_error(self, error: Exception) -> None: ...


def get_file_class(options: DecodeOptions) -> TrafficClass:
    return TrafficClass.SHORT_FILE if options.is_short_file else TrafficClass.LONG_FILE


class Stream(ABC):
    """A live turn or a file chunk. It ends with `complete`, `fail` or `close`.

    Each of those releases `lease`, under which the stream must allocate all of its resources.
    """

    # Context between live turns, as int16 samples. A model that uses it sets `trailing_samples`
    # before it completes. They become the `preceding_samples` of a turn that follows directly.
    preceding_samples: np.ndarray | None = None
    trailing_samples: np.ndarray | None = None

    def __init__(self, options: DecodeOptions, listener: StreamListener, is_live: bool) -> None:
        self.options = options
        self.listener = listener
        self.is_live = is_live
        self.traffic_class = TrafficClass.LIVE if is_live else get_file_class(options)
        self.lease = Lease()

    @property
    @abstractmethod
    def backlog_samples(self) -> int:
        """The number of samples that the stream buffers."""

    @abstractmethod
    def feed(self, pcm: bytes | bytearray, is_last: bool = False) -> None:
        """Append 16-bit mono audio at `SAMPLE_RATE`. `is_last` ends the utterance."""

    def set_keywords(self, keywords: tuple[str, ...]) -> None:
        """Replace the keywords for the audio that has not been transcribed yet."""
        self.options = replace(self.options, keywords=keywords)

    def close(self) -> None:
        """End the stream without notifying the listener."""
        self.lease.release()
        # A listener references its stream. Without this, each turn would leave a reference cycle
        # for a full garbage collection, which pauses all streams for tens of milliseconds.
        self.listener = _NullListener()

    def complete(self, transcript: Transcript) -> None:
        listener = self.listener
        self.close()
        try:
            listener.on_final(transcript)
        except Exception as error:  # after `close`, `fail` cannot reach the listener
            fail_request(listener.on_error, error)

    def fail(self, error: Exception) -> None:
        listener = self.listener
        self.close()
        listener.on_error(error)
