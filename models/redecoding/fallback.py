"""Repairs a window's final hypothesis with a limited number of further passes.

- Output that may be a copy of the prompt is compared with a pass without the prompt.
- Output that is truncated, empty or repetitive is compared with passes over parts of the window.
- Speech that no word covers is transcribed alone, and its words are inserted.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from msgspec import structs

from models.audio.split_points import find_part_boundaries
from models.redecoding.coverage import (
    SkippedSpan,
    find_skipped_spans,
)
from models.redecoding.hallucination_checks import (
    has_repetition_loop,
    is_repetition_confirmed,
    is_similar_text,
    may_repeat_prompt,
    trim_unspoken_copies,
)
from models.redecoding.interface import Hypothesis, WindowRecognizer
from models.redecoding.timestamps import clamp_words_to_segments
from models.redecoding.window import Window
from models.text.words import has_alphanumeric, insert_transcript, normalize_text
from models.types import SAMPLE_RATE, DecodeOptions, Transcript, Word

# The budget of a window, after its first pass: 6 passes for 30 s, and 4 for up to 20 s.
SECONDS_PER_FALLBACK_PASS = 5
MIN_FALLBACK_PASSES = 4
MIN_COVERAGE_CHECK_SECONDS = 2  # a single segment with less speech is not worth aligning
MIN_SPLIT_SECONDS = 4  # a window up to this long is not split
MAX_PART_SECONDS = 10  # on average
MIN_DETECTION_SECONDS = 3  # with less speech, a part is given the language of its window
# Recognizers invent text for a cough or a laugh. These are the thresholds of OpenAI's decoder.
MIN_RECOVERED_MEAN_LOGPROB = -1.0
MAX_RECOVERED_NO_SPEECH_PROB = 0.6
FIRST_TOKEN_LOGPROB_ALLOWANCE = 0.6  # a lone word has several spellings: two, Two, 2


def get_pass_budget(duration_seconds: float) -> int:
    """Return the number of passes that may follow the first one for a window of this duration."""
    return max(MIN_FALLBACK_PASSES, math.ceil(duration_seconds / SECONDS_PER_FALLBACK_PASS))


class FallbackDecoder:
    """Decodes one window. Without `reads_prompt`, the recognizer cannot copy its context."""

    def __init__(self, recognizer: WindowRecognizer, window: Window, *, reads_prompt: bool) -> None:
        self._recognizer = recognizer
        self._window = window
        self._reads_prompt = reads_prompt
        self._remaining_passes = 1 + get_pass_budget(window.duration_seconds)

    async def decode_partial(self, options: DecodeOptions, draft: Sequence[int]) -> Hypothesis:
        """Return a hypothesis that is marked unreliable if it needs more than a prompt fallback."""
        hypothesis, _ = await self._run_first_pass(options, draft)
        return replace(hypothesis, is_reliable=_is_reliable(hypothesis))

    async def decode_final(self, options: DecodeOptions, draft: Sequence[int]) -> Hypothesis:
        if self._needs_word_times(options):
            options = structs.replace(options, word_timestamps=True)
        hypothesis, options = await self._run_first_pass(options, draft)
        if (
            self._window.ends_in_speech
            and hypothesis.is_reliable
            and has_repetition_loop(hypothesis.tokens)
        ):
            # A model continues a repetition past the end of the audio, unless silence follows it.
            hypothesis = await self._run_pass(self._window.append_silence(), options)
        transcript = await self._repair_hypothesis(self._window, options, hypothesis)
        return replace(hypothesis, transcript=transcript)

    def _can_recover_speech(self, options: DecodeOptions) -> bool:
        # A translation's words do not follow the speech in order.
        return self._recognizer.may_skip_speech and not options.translate

    def _needs_word_times(self, options: DecodeOptions) -> bool:
        """Whether the window can have both words and skipped speech."""
        return self._can_recover_speech(options) and (
            self._window.speech_seconds > MIN_COVERAGE_CHECK_SECONDS
            or len(self._window.segments.starts) > 1
            or bool(options.context)
        )

    async def _run_pass(
        self, window: Window, options: DecodeOptions, draft: Sequence[int] = ()
    ) -> Hypothesis:
        self._remaining_passes -= 1
        return await self._recognizer.recognize_window(window.samples, options, draft)

    async def _run_first_pass(
        self, options: DecodeOptions, draft: Sequence[int]
    ) -> tuple[Hypothesis, DecodeOptions]:
        """Return a hypothesis and its options, which have no context if that may have caused a
        hallucination."""
        prompted = await self._run_pass(self._window, options, draft)
        if not (self._reads_prompt and options.context):
            return prompted, options
        text = prompted.transcript.text
        if _is_reliable(prompted) and not may_repeat_prompt(text, options.context):
            return prompted, options
        unprompted = await self._run_pass(self._window, _remove_context(options))
        # Similar text without the prompt shows that the speaker did say the prompt's words.
        if prompted.is_reliable and is_similar_text(text, unprompted.transcript.text):
            return prompted, options
        return unprompted, _remove_context(options)

    async def _repair_hypothesis(
        self, window: Window, options: DecodeOptions, hypothesis: Hypothesis
    ) -> Transcript:
        transcript = hypothesis.transcript
        if not transcript.words and hypothesis.is_reliable:
            return await self._recover_window(window, options, transcript)
        if not _is_reliable(hypothesis):
            split = await self._decode_parts(window, options, transcript.language)
            if split and not (
                hypothesis.is_reliable and is_repetition_confirmed(transcript.text, split.text)
            ):
                return split
        if transcript.words and transcript.has_word_timestamps:
            trim_unspoken_copies(transcript.words, window.speech_times)
            if self._can_recover_speech(options):
                await self._recover_spans(window, options, transcript)
        return transcript

    async def _decode_parts(
        self, window: Window, options: DecodeOptions, language: str | None
    ) -> Transcript | None:
        """Return the joined parts of `window`, or None if it or the budget is too small.

        A shorter window needs fewer tokens, and ends most repetition loops.
        """
        part_count = max(2, math.ceil(window.duration_seconds / MAX_PART_SECONDS))
        if window.duration_seconds <= MIN_SPLIT_SECONDS or part_count > self._remaining_passes:
            return None
        boundaries = find_part_boundaries(window.samples, part_count)
        decoded = []
        for start, stop in pairwise(boundaries):  # before any repair can use up the budget
            if (part := window.slice_samples(start, stop)).has_speech:
                part_options = _select_language(options, part, language)
                decoded.append(
                    (start, part, part_options, await self._run_pass(part, part_options))
                )
        joined = Transcript()
        for start, part, part_options, hypothesis in decoded:
            transcript = await self._repair_hypothesis(part, part_options, hypothesis)
            insert_transcript(joined, len(joined.words), transcript, start / SAMPLE_RATE)
        return joined

    async def _recover_window(
        self, window: Window, options: DecodeOptions, empty: Transcript
    ) -> Transcript:
        """Return the words of the parts of a window that has none, or else `empty`."""
        if not self._can_recover_speech(options) or window.speech_seconds <= MIN_SPLIT_SECONDS:
            return empty
        split = await self._decode_parts(window, options, empty.language)
        return split if split and _is_confident(split) else empty

    async def _recover_spans(
        self, window: Window, options: DecodeOptions, transcript: Transcript
    ) -> None:
        """Insert the words of skipped speech, longest span first while the budget lasts."""
        clamp_words_to_segments(transcript.words, window.segments)
        has_prompt = self._reads_prompt and bool(options.context)
        spans = find_skipped_spans(transcript.words, window, has_prompt)
        options = _remove_context(options) if has_prompt else options
        recovered = {}
        for span in sorted(spans, key=lambda span: span.start - span.end):
            if self._remaining_passes:
                recovered[span] = await self._decode_span(
                    window, span, options, transcript.language
                )
        for span in sorted(recovered, reverse=True):  # an insertion shifts the later indices
            _insert_recovered(transcript, span, recovered[span])

    async def _decode_span(
        self, window: Window, span: SkippedSpan, options: DecodeOptions, language: str | None
    ) -> Transcript:
        part = window.slice_samples(round(span.start * SAMPLE_RATE), round(span.end * SAMPLE_RATE))
        if not part.has_speech:
            return Transcript()
        options = _select_language(options, part, language)
        transcript = await self._repair_hypothesis(
            part, options, await self._run_pass(part, options)
        )
        return transcript if _is_confident(transcript) else Transcript()


def _is_reliable(hypothesis: Hypothesis) -> bool:
    return hypothesis.is_reliable and not has_repetition_loop(hypothesis.tokens)


def _is_confident(transcript: Transcript) -> bool:
    logprobs = [token.logprob for word in transcript.words for token in word.tokens]
    min_total_logprob = MIN_RECOVERED_MEAN_LOGPROB * len(logprobs) - FIRST_TOKEN_LOGPROB_ALLOWANCE
    return (
        has_alphanumeric(transcript.text)
        and sum(logprobs) >= min_total_logprob
        and transcript.no_speech_prob <= MAX_RECOVERED_NO_SPEECH_PROB
    )


def _remove_context(options: DecodeOptions) -> DecodeOptions:
    return structs.replace(options, prompt="", keywords=())


def _select_language(options: DecodeOptions, part: Window, language: str | None) -> DecodeOptions:
    if options.language or part.speech_seconds >= MIN_DETECTION_SECONDS:
        return options
    return structs.replace(options, language=language)


def _insert_recovered(transcript: Transcript, span: SkippedSpan, recovered: Transcript) -> None:
    """Insert `recovered`, without a word at either end that its neighbour already contains.

    Such a word was not skipped: it was misaligned, or the span includes a part of it.
    """
    words, index = transcript.words, span.word_index
    recovered.words = [
        word for word in recovered.words if span.start + word.end < span.max_word_end
    ]
    if index and recovered.words and _contains_word(words[index - 1], recovered.words[0]):
        del recovered.words[0]
    if index < len(words) and recovered.words and _contains_word(words[index], recovered.words[-1]):
        del recovered.words[-1]
    if recovered.words and index < len(words):
        words[index].start = max(words[index].start, span.start + recovered.words[-1].end)
    insert_transcript(transcript, index, recovered, span.start)


def _contains_word(word: Word, other: Word) -> bool:
    return normalize_text(other.text) in normalize_text(word.text)
