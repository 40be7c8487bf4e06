"""Language identification for a model that has none, and a fallback for the languages it lacks.

The primary model transcribes every window first. A transcript with a high score and a clear text
language is accepted, so the common case runs no second model. Otherwise the fallback model detects
the language from the audio, and transcribes the window if the primary model lacks that language.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from msgspec import structs

from models.audio.gain import normalize_gain
from models.redecoding.interface import Hypothesis, LanguageDetector, Transcriber
from models.redecoding.language_changes import MultilingualTranscriber
from models.redecoding.language_evidence import get_logprobs, has_low_score
from models.text.language_identifier import TextLanguageIdentifier
from models.text.languages import Detection, restrict_probabilities, select_language
from models.types import SAMPLE_RATE, DecodeOptions, Transcript

# The total probability of unsupported languages above which a final pass uses the fallback model.
FALLBACK_PROBABILITY = 0.5
# Deltas cannot be retracted, and detection is noisy on a word or two, so both need more certainty.
HIGH_PROBABILITY = 0.9
MAX_SHORT_SPEECH_SECONDS = 1.5
FIRST_DETECTION_SAMPLES = 2 * SAMPLE_RATE  # partial decodes detect again at each doubling


@dataclass(frozen=True, kw_only=True)
class FallbackModel:
    """A model that detects the spoken language, and can transcribe any language that it detects."""

    detector: LanguageDetector
    transcriber: Transcriber


@dataclass(frozen=True, kw_only=True)
class _AudioDetection:
    unsupported_probability: float  # the total over the languages that the primary model lacks
    supported: Detection | None  # the most probable language of each kind
    unsupported: Detection | None


class _Route(Enum):
    UNDECIDED = auto()
    PRIMARY = auto()
    FALLBACK = auto()


class LanguageRouter:
    """The routing state that all streams of a primary model share. It supports `languages`."""

    def __init__(self, languages: Iterable[str]) -> None:
        self.fallback: FallbackModel | None = None  # set once the engine has loaded every model
        self._languages = frozenset(languages)
        self._identifier = TextLanguageIdentifier(self._languages)

    def create_transcriber(self, primary: Transcriber, options: DecodeOptions) -> Transcriber:
        """Return the transcriber for one stream with `options`."""
        if options.language and self.supports_language(options.language):
            return primary
        inner: Transcriber
        detector: LanguageDetector
        if self.fallback and options.allow_fallback_model:
            inner = _RoutingTranscriber(self, primary, self.fallback)
            detector = self.fallback.detector
        else:
            inner = detector = _IdentifyingTranscriber(self, primary)
        if options.language:
            return inner
        return MultilingualTranscriber(inner, detector=detector, identifier=self._identifier)

    def supports_language(self, language: str) -> bool:
        return language in self._languages

    def identify_text_language(
        self, transcript: Transcript, options: DecodeOptions
    ) -> Detection | None:
        """Return the language of the primary model's `transcript`, or None if it is uncertain."""
        if has_low_score(get_logprobs(transcript.words)):
            return None
        return self._identifier.identify_language(transcript.text, options.candidate_languages)

    async def detect_audio_language(
        self, detector: LanguageDetector, samples: np.ndarray, options: DecodeOptions
    ) -> _AudioDetection:
        probabilities = await detector.detect_language(normalize_gain(samples))
        probabilities = restrict_probabilities(probabilities, options.candidate_languages)
        supported = {code: p for code, p in probabilities.items() if code in self._languages}
        unsupported = {code: p for code, p in probabilities.items() if code not in supported}
        return _AudioDetection(
            unsupported_probability=sum(unsupported.values()),
            supported=select_language(supported),
            unsupported=select_language(unsupported),
        )


class _IdentifyingTranscriber:
    """Adds the text language to the primary model's final transcripts, and runs no other model.

    It is also the `LanguageDetector` for a stretch of a window.
    """

    def __init__(self, router: LanguageRouter, primary: Transcriber) -> None:
        self._router = router
        self._primary = primary

    async def transcribe_window(
        self,
        samples: np.ndarray,
        options: DecodeOptions,
        *,
        draft: Sequence[int] = (),
        is_final: bool = True,
    ) -> Hypothesis:
        hypothesis = await self._primary.transcribe_window(
            samples, options, draft=draft, is_final=is_final
        )
        if not is_final or options.language:
            return hypothesis
        detection = self._router.identify_text_language(hypothesis.transcript, options)
        return _set_language(hypothesis, detection)

    async def detect_language(self, samples: np.ndarray) -> dict[str, float]:
        hypothesis = await self.transcribe_window(samples, DecodeOptions())
        return dict([hypothesis.detection]) if hypothesis.detection else {}


class _RoutingTranscriber:
    """Selects a model for each window of one stream.

    A final pass ignores the route of the partial decodes, so its result equals that of a file.
    """

    def __init__(
        self, router: LanguageRouter, primary: Transcriber, fallback: FallbackModel
    ) -> None:
        self._router = router
        self._primary = primary
        self._fallback = fallback
        self._reset_route()

    def _reset_route(self) -> None:
        self._route = _Route.UNDECIDED
        self._next_detection_samples = FIRST_DETECTION_SAMPLES
        self._fallback_draft: Sequence[int] = ()  # the stream's draft may be the primary model's

    async def transcribe_window(
        self,
        samples: np.ndarray,
        options: DecodeOptions,
        *,
        draft: Sequence[int] = (),
        is_final: bool = True,
    ) -> Hypothesis:
        if is_final:
            self._reset_route()
            return await self._transcribe_final(samples, options)
        if self._route is _Route.FALLBACK:
            return await self._transcribe_fallback_partial(samples, options)
        hypothesis = await self._primary.transcribe_window(
            samples, options, draft=draft, is_final=False
        )
        if self._route is _Route.UNDECIDED and hypothesis.speech_seconds != 0:
            self._route = await self._select_partial_route(samples, options, hypothesis.transcript)
        if self._route is _Route.FALLBACK:
            return await self._transcribe_fallback_partial(samples, options)
        return replace(hypothesis, can_confirm=self._route is _Route.PRIMARY)

    async def _transcribe_final(self, samples: np.ndarray, options: DecodeOptions) -> Hypothesis:
        if options.language:
            is_supported = self._router.supports_language(options.language)
            transcriber = self._primary if is_supported else self._fallback.transcriber
            return await transcriber.transcribe_window(samples, options)
        hypothesis = await self._primary.transcribe_window(samples, options)
        text_detection = self._router.identify_text_language(hypothesis.transcript, options)
        if text_detection or not hypothesis.speech_seconds:
            return _set_language(hypothesis, text_detection)
        detection = await self._detect_audio_language(samples, options)
        is_short = hypothesis.speech_seconds <= MAX_SHORT_SPEECH_SECONDS
        threshold = HIGH_PROBABILITY if is_short else FALLBACK_PROBABILITY
        if detection.unsupported and detection.unsupported_probability > threshold:
            options = structs.replace(options, language=detection.unsupported.language)
            hypothesis = await self._fallback.transcriber.transcribe_window(samples, options)
            return _set_language(hypothesis, detection.unsupported)
        return _set_language(hypothesis, detection.supported)

    async def _detect_audio_language(
        self, samples: np.ndarray, options: DecodeOptions
    ) -> _AudioDetection:
        return await self._router.detect_audio_language(self._fallback.detector, samples, options)

    async def _select_partial_route(
        self, samples: np.ndarray, options: DecodeOptions, transcript: Transcript
    ) -> _Route:
        if self._router.identify_text_language(transcript, options):
            return _Route.PRIMARY
        if len(samples) < self._next_detection_samples:
            return _Route.UNDECIDED
        self._next_detection_samples = 2 * len(samples)
        detection = await self._detect_audio_language(samples, options)
        if detection.unsupported_probability > HIGH_PROBABILITY:
            return _Route.FALLBACK
        if 1 - detection.unsupported_probability > HIGH_PROBABILITY:
            return _Route.PRIMARY
        return _Route.UNDECIDED

    async def _transcribe_fallback_partial(
        self, samples: np.ndarray, options: DecodeOptions
    ) -> Hypothesis:
        hypothesis = await self._fallback.transcriber.transcribe_window(
            samples, options, draft=self._fallback_draft, is_final=False
        )
        if hypothesis.is_reliable:
            self._fallback_draft = hypothesis.tokens
        return hypothesis


def _set_language(hypothesis: Hypothesis, detection: Detection | None) -> Hypothesis:
    if detection and not hypothesis.transcript.language:
        hypothesis.transcript.language = detection.language
    return replace(hypothesis, detection=detection)
