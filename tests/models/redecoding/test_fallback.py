"""Fallback passes and word times, with a fake recognizer that makes the errors of real ones.

A word is a square wave whose amplitude identifies it, so any slice of the audio can be recognized.
"""

import asyncio
from itertools import groupby, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.auxiliary.silero import VAD_WINDOW_SAMPLES
from models.redecoding.interface import Hypothesis
from models.redecoding.timestamps import VAD_ONSET_DELAY_SECONDS, VAD_WINDOW_SECONDS
from models.redecoding.window_transcriber import WindowTranscriber
from models.types import SAMPLE_RATE, DecodeOptions, Token, Transcript, Word
from tests.support.data import make_silence

NOISE, COUGH = "noise", "cough"  # the VAD takes both for speech, and the recognizer a cough
SENTENCE = "alpha bravo charlie delta echo foxtrot golf hotel"
VOCABULARY = [*SENTENCE.split(), "yes", "please", "four", "two", NOISE, COUGH]
MIN_AMPLITUDE = 5000
WORD_SAMPLES, WORD_GAP_SAMPLES = 13 * VAD_WINDOW_SAMPLES, 2 * VAD_WINDOW_SAMPLES


def make_audio(*parts):
    """Join `parts`, each of which is text or a number of seconds of silence."""
    arrays = []
    for part in parts:
        if not isinstance(part, str):
            arrays.append(make_silence(part))
            continue
        for text in part.split():
            amplitude = MIN_AMPLITUDE + VOCABULARY.index(text)
            sample_count = WORD_SAMPLES // 3 if text == NOISE else WORD_SAMPLES
            arrays += [np.resize([amplitude, -amplitude], sample_count), np.zeros(WORD_GAP_SAMPLES)]
    return np.concatenate(arrays).astype(np.int16)


def make_word(text, start, end):
    token = Token(VOCABULARY.index(text), text.encode(), -2.0 if text == COUGH else -0.1)
    return Word(f" {text}", start, end, [token])


def read_words(samples):
    amplitudes = np.abs(samples)
    bounds = [0, *(np.flatnonzero(np.diff(amplitudes)) + 1).tolist(), len(samples)]
    return [
        make_word(VOCABULARY[amplitude - MIN_AMPLITUDE], start / SAMPLE_RATE, stop / SAMPLE_RATE)
        for start, stop in pairwise(bounds)
        if (amplitude := amplitudes[start]) and stop - start > WORD_SAMPLES // 2
    ]


def add_pauses_to_words(words):
    """Start each word at the end of the previous one, as Whisper's alignment does."""
    for word, previous_end in zip(words, [0.0, *(word.end for word in words)]):
        word.start = previous_end
    return words


class FakeVad:
    async def find_speech(self, samples):
        centers = samples[VAD_WINDOW_SAMPLES // 2 :: VAD_WINDOW_SAMPLES]
        return np.flatnonzero(centers) * VAD_WINDOW_SECONDS


class FakeRecognizer:
    """Outputs `corrupt_words(spoken words, options)`, truncated to `max_words`."""

    may_skip_speech = True

    def __init__(self, corrupt_words=lambda words, options: words, max_words=1000):
        self.corrupt_words = corrupt_words
        self.max_words = max_words
        self.pass_options = []

    async def recognize_window(self, samples, options, draft):
        self.pass_options.append(options)
        all_words = self.corrupt_words(read_words(samples), options)
        words = all_words[: self.max_words]
        return Hypothesis(
            transcript=Transcript(words=words, language=options.language or "en"),
            tokens=[word.tokens[0].id for word in words],
            is_reliable=words == all_words,
        )


def transcribe_audio(recognizer, samples, reads_prompt=True, **options):
    transcriber = WindowTranscriber(
        recognizer, vad=FakeVad(), decode_fallback=True, reads_prompt=reads_prompt
    )
    options = DecodeOptions(word_timestamps=True, **options)
    return asyncio.run(transcriber.transcribe_window(samples, options)).transcript


def skip_replies(words, options):
    """Omit every word outside `SENTENCE`, unless those are the majority."""
    kept = [word for word in words if word.text[1:] in SENTENCE]
    return add_pauses_to_words(kept if 2 * len(kept) > len(words) else words)


def assert_words_are_spoken(transcript, samples):
    expected = read_words(samples)
    assert transcript.text.split() == [word.text.strip() for word in expected]
    tolerance = VAD_ONSET_DELAY_SECONDS + 2 * VAD_WINDOW_SECONDS
    for word, expected_word in zip(transcript.words, expected):
        assert word.start == pytest.approx(expected_word.start, abs=tolerance)
        assert word.end == pytest.approx(expected_word.end, abs=tolerance)


pause_seconds = st.floats(0.25, 4)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(["yes", "yes please"]), pause_seconds), max_size=2))
def test_each_skipped_reply_is_inserted_with_one_pass(replies):
    parts = [part for text, pause in replies for part in (pause, text, pause, SENTENCE)]
    samples, recognizer = make_audio(SENTENCE, *parts), FakeRecognizer(skip_replies)
    assert_words_are_spoken(transcribe_audio(recognizer, samples), samples)
    assert len(recognizer.pass_options) == 1 + len(replies)


@pytest.mark.parametrize(
    "parts",
    [("yes", 1, SENTENCE), (SENTENCE, 1, "yes"), (SENTENCE, "yes please two", SENTENCE)],
    ids=["first", "last", "without_pauses"],
)
def test_skipped_speech_is_recovered_in_any_position(parts):
    samples = make_audio(*parts)
    transcript = transcribe_audio(FakeRecognizer(skip_replies), samples)
    assert transcript.text == " ".join(part for part in parts if isinstance(part, str))


def test_short_reply_is_decoded_in_language_of_its_window():
    recognizer = FakeRecognizer(skip_replies)
    transcribe_audio(recognizer, make_audio(SENTENCE, 1, "yes"))
    assert [options.language for options in recognizer.pass_options] == [None, "en"]


def test_low_confidence_text_for_skipped_sound_is_not_inserted():
    recognizer = FakeRecognizer(skip_replies)
    assert transcribe_audio(recognizer, make_audio(SENTENCE, 1, COUGH)).text == SENTENCE
    assert len(recognizer.pass_options) == 2


def test_misaligned_word_is_not_inserted_twice():
    def align_early(words, options):
        if len(words) > 1:
            words[-1].start, words[-1].end = words[-2].end - 0.1, words[-2].end
        return words

    recognizer = FakeRecognizer(align_early)
    assert transcribe_audio(recognizer, make_audio(SENTENCE, 1, "yes")).text == f"{SENTENCE} yes"
    assert len(recognizer.pass_options) == 2


def test_number_that_spans_pauses_keeps_its_times_and_is_not_decoded_again():
    def join_digits(words, options):
        return [Word(" 424", words[0].start, words[-1].end, words[0].tokens)]

    recognizer = FakeRecognizer(join_digits)
    [word] = transcribe_audio(recognizer, make_audio("four", 0.5, "two", 0.5, "four")).words
    assert word.start == 0
    assert len(recognizer.pass_options) == 1


@settings(max_examples=30)
@given(pause_seconds, pause_seconds)
def test_word_after_noise_starts_at_its_speech(first_pause, second_pause):
    samples = make_audio(SENTENCE, first_pause, NOISE, second_pause, SENTENCE)
    recognizer = FakeRecognizer(skip_replies)
    assert_words_are_spoken(transcribe_audio(recognizer, samples), samples)
    assert len(recognizer.pass_options) == 1


@pytest.mark.parametrize(
    "options", [{"keywords": ("golf", "alpha")}, {"prompt": "alpha bravo charlie"}]
)
def test_first_words_that_equal_end_of_context_are_recovered(options):
    def continue_context(words, options):
        return add_pauses_to_words(
            [w for w in words[:3] if w.text[1:] not in options.context] + words[3:]
        )

    samples = make_audio(SENTENCE)
    assert transcribe_audio(FakeRecognizer(continue_context), samples, **options).text == SENTENCE


def test_lone_keyword_is_not_decoded_again_by_recognizer_that_reads_no_prompt():
    recognizer = FakeRecognizer()
    transcribe_audio(recognizer, make_audio("golf"), reads_prompt=False, keywords=("golf",))
    assert len(recognizer.pass_options) == 1


def test_spoken_repetition_is_kept_although_parts_miscount_it():
    def miscount_parts(words, options):
        return (
            words if len(words) > 24 else [*words, make_word("yes", words[-1].end, words[-1].end)]
        )

    samples = make_audio("two", "four " * 24, "two")
    assert_words_are_spoken(transcribe_audio(FakeRecognizer(miscount_parts), samples), samples)


def test_repetition_that_ends_with_the_audio_is_decoded_again_with_silence():
    class ContinuingRecognizer(FakeRecognizer):
        async def recognize_window(self, samples, options, draft):
            hypothesis = await super().recognize_window(samples, options, draft)
            if samples[-SAMPLE_RATE // 4 :].any():
                words = hypothesis.transcript.words
                words.append(make_word("yes", words[-1].end, words[-1].end))
            return hypothesis

    samples = make_audio("four " * 24, "two")
    assert_words_are_spoken(transcribe_audio(ContinuingRecognizer(), samples), samples)


def test_loop_that_parts_do_not_confirm_is_replaced():
    def loop_in_long_window(words, options):
        return [make_word("yes", w.start, w.end) for w in words] if len(words) > 20 else words

    samples = make_audio(SENTENCE, SENTENCE, SENTENCE)
    assert_words_are_spoken(transcribe_audio(FakeRecognizer(loop_in_long_window), samples), samples)


@pytest.mark.parametrize("text", ["two" + " four" * 8, "four " * 8 + "two"])
def test_surplus_copies_at_end_of_audio_are_removed(text):
    def add_copies(words, options):
        end = words[-1].end
        return [*words, make_word("four", end - 0.1, end), make_word("four", end, end)]

    assert transcribe_audio(FakeRecognizer(add_copies), make_audio(text)).text == text


def test_repetition_that_recognizer_omits_is_recovered_from_shorter_parts():
    def omit_long_runs(words, options):
        runs = [list(run) for _, run in groupby(words, lambda word: word.text)]
        return [word for run in runs if len(run) < 12 for word in run]

    samples = make_audio("two", "four " * 15)
    assert_words_are_spoken(transcribe_audio(FakeRecognizer(omit_long_runs), samples), samples)


def test_truncated_window_is_completed_from_its_parts():
    samples = make_audio(*[SENTENCE] * 7)
    assert_words_are_spoken(transcribe_audio(FakeRecognizer(max_words=20), samples), samples)


@pytest.mark.parametrize("prompt", ["", "yes"])
@pytest.mark.parametrize(("seconds", "max_passes"), [(30, 7), (20, 5), (5, 5)])
@pytest.mark.parametrize(
    "corrupt_words",
    [
        pytest.param(lambda words, options: [], id="empty"),
        pytest.param(lambda words, options: words[:1], id="skipping"),
        pytest.param(lambda words, options: words[::4], id="many_gaps"),
        pytest.param(lambda words, options: [make_word("yes", 0, 0)] * 50, id="looping"),
        pytest.param(lambda words, options: [make_word("yes", 0, 0)] * 500, id="truncated"),
    ],
)
def test_always_unreliable_audio_stays_within_budget(corrupt_words, seconds, max_passes, prompt):
    recognizer = FakeRecognizer(corrupt_words, max_words=100)
    transcribe_audio(
        recognizer, make_audio(*[SENTENCE] * 8)[: seconds * SAMPLE_RATE], prompt=prompt
    )
    assert 1 < len(recognizer.pass_options) <= max_passes
