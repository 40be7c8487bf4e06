"""Transcribes each stretch of a window in its own language.

In one pass, Whisper translates a second language and Parakeet omits one. A window whose first pass
shows no sign of that costs nothing more. Any other window costs at most `MAX_STRETCHES` detections,
and if they find another language, one more transcription of each part of its audio.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, groupby

import numpy as np
from msgspec import structs

from models.audio.gain import normalize_gain
from models.redecoding.interface import Hypothesis, LanguageDetector, Transcriber
from models.redecoding.language_evidence import (
    Stretch,
    flag_stretches,
    is_detection_certain,
    split_stretches,
)
from models.text.language_identifier import TextLanguageIdentifier
from models.text.languages import restrict_probabilities, select_language
from models.text.words import insert_transcript
from models.types import SAMPLE_RATE, DecodeOptions, Transcript

# Limits on the probability of the window's language in a stretch that gets another language.
MAX_REPLACED_PROBABILITY = 0.05  # the other is certain; related languages share more than this
MAX_EXCLUDED_PROBABILITY = 0.005  # the other is uncertain, as it is for accented speech
MIN_EXCLUSION_SECONDS = 3  # of speech


class MultilingualTranscriber:
    """Wraps `inner`, which detects one language per window, for one stream without a `language`.

    `identifier` is for a model whose hypotheses have no `slice_probabilities`.
    """

    def __init__(
        self,
        inner: Transcriber,
        *,
        detector: LanguageDetector,
        identifier: TextLanguageIdentifier | None,
    ) -> None:
        self._inner = inner
        self._detector = detector
        self._identifier = identifier
        self._known_languages: dict[str, None] = {}  # an ordered set, from the earlier windows

    async def transcribe_window(
        self,
        samples: np.ndarray,
        options: DecodeOptions,
        *,
        draft: Sequence[int] = (),
        is_final: bool = True,
    ) -> Hypothesis:
        hypothesis = await self._inner.transcribe_window(
            samples, options, draft=draft, is_final=is_final
        )
        if not is_final or not hypothesis.speech_seconds:
            return hypothesis
        hypothesis = await self._apply_stretch_languages(samples, options, hypothesis)
        transcript = hypothesis.transcript
        if transcript.is_language_certain:
            self._known_languages |= dict.fromkeys(transcript.languages)
        elif transcript.has_unknown_language(self._known_languages):
            options = options.restrict_languages(self._known_languages)
            return await self._inner.transcribe_window(samples, options)
        return hypothesis

    async def _apply_stretch_languages(
        self, samples: np.ndarray, options: DecodeOptions, hypothesis: Hypothesis
    ) -> Hypothesis:
        """Return `hypothesis`, or its replacement if it has the wrong language for a stretch."""
        language, probability = hypothesis.detection or (None, 0.0)
        stretches = split_stretches(hypothesis.speech_times, len(samples) / SAMPLE_RATE)
        detections = await self._detect_flagged_stretches(samples, options, hypothesis, stretches)
        languages = select_stretch_languages(language, stretches, detections)
        is_certain = is_detection_certain(probability, hypothesis.speech_seconds or 0) or any(
            is_detection_certain(
                max(probabilities.values(), default=0), stretches[i].speech_seconds
            )
            for i, probabilities in detections.items()
        )
        # A fallback pass over a part of the window may have detected a language of its own.
        if set(languages) != {language} or (language and _has_other_language(hypothesis, language)):
            hypothesis = await self._transcribe_runs(samples, options, stretches, languages)
        hypothesis.transcript.is_language_certain = is_certain
        return hypothesis

    async def _detect_flagged_stretches(
        self,
        samples: np.ndarray,
        options: DecodeOptions,
        hypothesis: Hypothesis,
        stretches: Sequence[Stretch],
    ) -> dict[int, dict[str, float]]:
        """Return the candidates' probabilities for each flagged stretch, by its index."""
        if len(stretches) == 1:
            return {}
        flags = flag_stretches(hypothesis, stretches, self._identifier)
        detections = {}
        for index, stretch in compress(enumerate(stretches), flags):
            audio = normalize_gain(_slice_audio(samples, stretch.start, stretch.end))
            probabilities = await self._detector.detect_language(audio)
            detections[index] = restrict_probabilities(probabilities, options.candidate_languages)
        return detections

    async def _transcribe_runs(
        self,
        samples: np.ndarray,
        options: DecodeOptions,
        stretches: Sequence[Stretch],
        languages: Sequence[str | None],
    ) -> Hypothesis:
        """Transcribe each run of consecutive `stretches` with equal `languages`, and join them."""
        joined = Hypothesis(transcript=Transcript(no_speech_prob=1.0), tokens=[])
        for language, group in groupby(zip(languages, stretches), key=lambda pair: pair[0]):
            run = [stretch for _, stretch in group]
            hypothesis = await self._inner.transcribe_window(
                _slice_audio(samples, run[0].start, run[-1].end),
                structs.replace(options, language=language),
            )
            joined = _append_hypothesis(joined, hypothesis, run[0].start)
        return joined


def select_stretch_languages(
    window_language: str | None,
    stretches: Sequence[Stretch],
    detections: Mapping[int, Mapping[str, float]],
) -> list[str | None]:
    """Return the language of each stretch, or None for one that must be transcribed to find it.

    A stretch without an entry in `detections` has `window_language`. A new language needs one
    stretch that is certainly in it. Other stretches may then take it on less evidence.
    """
    allowed = [window_language] if window_language else []
    for index, probabilities in detections.items():
        detection = select_language(probabilities)
        if (
            detection
            and is_detection_certain(detection.probability, stretches[index].speech_seconds)
            and _get_max_probability(probabilities, window_language) < MAX_REPLACED_PROBABILITY
        ):
            allowed.append(detection.language)
    return [
        _select_allowed_language(detections[index], allowed, stretch)
        if index in detections and allowed
        else window_language
        for index, stretch in enumerate(stretches)
    ]


def _select_allowed_language(
    probabilities: Mapping[str, float], allowed: Sequence[str], stretch: Stretch
) -> str | None:
    language = max(allowed, key=partial(_get_max_probability, probabilities))
    is_excluded = _get_max_probability(probabilities, language) < MAX_EXCLUDED_PROBABILITY
    return None if is_excluded and stretch.speech_seconds >= MIN_EXCLUSION_SECONDS else language


def _get_max_probability(probabilities: Mapping[str, float], language: str | None) -> float:
    """A language without a score may have all the mass that `probabilities` omits."""
    return probabilities.get(language or "", 1 - sum(probabilities.values()))


def _has_other_language(hypothesis: Hypothesis, language: str) -> bool:
    return any(code != language for code in hypothesis.transcript.languages)


def _slice_audio(samples: np.ndarray, start: float, end: float) -> np.ndarray:
    return samples[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)]


def _append_hypothesis(joined: Hypothesis, part: Hypothesis, offset_seconds: float) -> Hypothesis:
    transcript, addition = joined.transcript, part.transcript
    if addition.words:
        insert_transcript(transcript, len(transcript.words), addition, offset_seconds)
        transcript.no_speech_prob = min(transcript.no_speech_prob, addition.no_speech_prob)
    return replace(
        joined,
        tokens=joined.tokens + part.tokens,
        is_reliable=joined.is_reliable and part.is_reliable,
    )
