"""The interface that a model implements to be served by a `Redecoder`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from models.text.languages import Detection
from models.types import DecodeOptions, Transcript

LANGUAGE_SLICE_SECONDS = 3


class SliceProbabilities(NamedTuple):
    """Language probabilities for each `LANGUAGE_SLICE_SECONDS` of a window, as [slices]."""

    same: np.ndarray  # of the window's language
    other: np.ndarray  # of the most probable other candidate


@dataclass(frozen=True, kw_only=True)
class Hypothesis:
    """The result of one pass over a window. Word times are in seconds from the window's start."""

    transcript: Transcript
    tokens: list[int]  # checked for repetition loops, and the draft of the window's next pass
    is_reliable: bool = True  # False if decoding was truncated or failed a hallucination check
    speech_seconds: float | None = None  # according to the VAD; None if it did not run
    can_confirm: bool = True  # False if a partial decode's words must not be emitted yet
    speech_times: np.ndarray = field(default_factory=lambda: np.empty(0))  # as in `timestamps`
    detection: Detection | None = None  # the language of the first pass, among the candidates
    slice_probabilities: SliceProbabilities | None = None


class WindowRecognizer(Protocol):
    """Transcribes at most `MAX_WINDOW_SAMPLES` in one pass, and keeps no state between passes."""

    # Whether a hypothesis can omit whole sentences. If so, final passes request word timestamps,
    # which the recognizer must support, and compare them with the VAD's output.
    may_skip_speech: bool

    async def recognize_window(
        self, samples: np.ndarray, options: DecodeOptions, draft: Sequence[int]
    ) -> Hypothesis:
        """Transcribe the int16 `samples`. This runs in a `Task`, which may be cancelled.

        `draft` is empty, or the tokens of an earlier pass from the same start. It may be used to
        save work, but must not change the result. A transcript without word timestamps must have
        `has_word_timestamps` false, and each of its words must span the whole window.
        """


class Transcriber(Protocol):
    """A recognizer together with the steps around its pass, as in `WindowTranscriber`."""

    async def transcribe_window(
        self,
        samples: np.ndarray,
        options: DecodeOptions,
        *,
        draft: Sequence[int] = (),
        is_final: bool = True,
    ) -> Hypothesis: ...


class LanguageDetector(Protocol):
    async def detect_language(self, samples: np.ndarray) -> dict[str, float]:
        """Return the probabilities of language codes for the int16 `samples`.

        They sum to 1, unless the detector scores only the most probable language, or none.
        """
