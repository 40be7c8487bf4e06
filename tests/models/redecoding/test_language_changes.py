"""Transcribes synthetic audio whose sample values name its language, with fake models."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.batching.coroutine_batching import Task
from models.batching.traffic_class import TrafficClass
from models.redecoding.interface import LANGUAGE_SLICE_SECONDS, Hypothesis, SliceProbabilities
from models.redecoding.language_changes import MultilingualTranscriber, select_stretch_languages
from models.redecoding.language_evidence import (
    MAX_STRETCHES,
    MIN_STRETCH_SECONDS,
    Stretch,
    split_stretches,
)
from models.redecoding.language_restriction import MAX_FORCED_PASSES, RestrictingTranscriber
from models.redecoding.language_routing import FallbackModel, LanguageRouter
from models.redecoding.timestamps import VAD_WINDOW_SECONDS
from models.redecoding.window_transcriber import WindowTranscriber
from models.text.languages import select_language
from models.types import SAMPLE_RATE, DecodeOptions, Token, Transcript, Word

SENTENCES = {
    "en": "What do I care for food and the weather?",
    "de": "Dieses Sediment war nötig, um Strände zu bilden.",
    "zh": "广 州 市 房 地 产 协 会",
}
LEVELS = {language: 10_000 + index for index, language in enumerate(SENTENCES)}
PAUSE_SECONDS = 0.5


def make_audio(*languages, seconds=3):
    """Return one sentence of `seconds` in each of `languages`, each followed by a pause."""
    counts = [int(seconds * SAMPLE_RATE), int(PAUSE_SECONDS * SAMPLE_RATE)]
    parts = [np.repeat([LEVELS[language], 0], counts) for language in languages]
    return np.concatenate(parts).astype(np.int16)


def find_sentences(samples):
    """Return the language and the start in seconds of each sentence."""
    starts = np.flatnonzero(np.diff(samples, prepend=0) > 0)
    languages = {level: language for language, level in LEVELS.items()}
    return [(languages[samples[start]], start / SAMPLE_RATE) for start in starts]


def make_words(text, start, logprob=-0.05):
    return [Word(f" {word}", start, start, [Token(1, b"", logprob)]) for word in text.split()]


class LevelVad:
    async def find_speech(self, samples):
        levels = samples[:: round(VAD_WINDOW_SECONDS * SAMPLE_RATE)]
        return np.flatnonzero(levels) * VAD_WINDOW_SECONDS


class FakeWhisper:
    """Detects the first sentence's language with `probability`, and translates the others."""

    may_skip_speech = False

    def __init__(self, probability=0.99):
        self.probability = probability
        self.pass_count = self.detection_count = 0

    def get_probabilities(self, samples):
        (spoken, _), *_ = find_sentences(samples)
        rest = (1 - self.probability) / 2
        return {code: self.probability if code == spoken else rest for code in SENTENCES}

    async def detect_language(self, samples):
        self.detection_count += 1
        return self.get_probabilities(samples)

    async def recognize_window(self, samples, options, draft):
        self.pass_count += 1
        detection = select_language(self.get_probabilities(samples), options.candidate_languages)
        language = options.language or detection.language
        words = [w for _, t in find_sentences(samples) for w in make_words(SENTENCES[language], t)]
        slice_samples = LANGUAGE_SLICE_SECONDS * SAMPLE_RATE
        slices = np.pad(samples, (0, 10 * slice_samples - len(samples))).reshape(10, -1)
        same = (slices == LEVELS[language]).sum(1) / (slices > 0).sum(1).clip(min=1)
        return Hypothesis(
            transcript=Transcript(words=words, language=language),
            tokens=[],
            detection=detection,
            slice_probabilities=SliceProbabilities(same=same, other=1 - same),
        )


class FakeParakeet:
    """Writes gibberish for Chinese. With `omits_speech`, it keeps only the last language."""

    may_skip_speech = False

    def __init__(self, omits_speech):
        self.omits_speech = omits_speech
        self.pass_count = 0

    async def recognize_window(self, samples, options, draft):
        self.pass_count += 1
        sentences, words = find_sentences(samples), []
        for language, start in sentences:
            if language == "zh":
                words += make_words("Guadalhu, for the time, don't tell you.", start, logprob=-0.5)
            elif language == sentences[-1][0] or not self.omits_speech:
                words += make_words(SENTENCES[language], start)
        return Hypothesis(transcript=Transcript(words=words, language=options.language), tokens=[])


class FakeQwen:
    """Names Chinese for any audio. A forced language scores high only if it is the spoken one."""

    may_skip_speech = False
    pass_count = 0

    async def recognize_window(self, samples, options, draft):
        self.pass_count += 1
        [(spoken, _)], language = find_sentences(samples), options.language or "zh"
        words = make_words(language, 0, logprob=-0.1 if language == spoken else -1)
        return Hypothesis(transcript=Transcript(words=words, language=language), tokens=[])


def wrap_recognizer(recognizer):
    return WindowTranscriber(recognizer, vad=LevelVad(), decode_fallback=False)


def create_whisper_transcriber(whisper):
    return MultilingualTranscriber(wrap_recognizer(whisper), detector=whisper, identifier=None)


def transcribe_window(transcriber, samples, is_final=True, **options):
    results = []

    async def store_result():
        decode_options = DecodeOptions(**options)
        results.append(
            await transcriber.transcribe_window(samples, decode_options, is_final=is_final)
        )

    Task(store_result(), on_error=results.append, traffic_class=TrafficClass.LONG_FILE).resume()
    return results[0].transcript


def assert_sentences(transcript, languages):
    expected = "".join(SENTENCES[language] for language in languages)
    assert transcript.text.replace(" ", "") == expected.replace(" ", "")
    assert transcript.languages == tuple(dict.fromkeys(languages))


@pytest.fixture(scope="module")
def router():
    return LanguageRouter(["de", "en", "fr"])


def route_window(router, parakeet, whisper, samples, **options):
    router.fallback = FallbackModel(detector=whisper, transcriber=wrap_recognizer(whisper))
    transcriber = router.create_transcriber(wrap_recognizer(parakeet), DecodeOptions(**options))
    return transcribe_window(transcriber, samples, **options)


@given(st.lists(st.tuples(st.integers(1, 120), st.integers(0, 30)), min_size=1, max_size=30))
def test_stretches_partition_window_at_pauses_within_limits(runs):
    is_speech = np.concatenate([np.repeat([1, 0], counts) for counts in runs])
    speech_times = np.flatnonzero(is_speech) * VAD_WINDOW_SECONDS
    duration = len(is_speech) * VAD_WINDOW_SECONDS
    stretches = split_stretches(speech_times, duration)
    assert len(stretches) <= MAX_STRETCHES
    assert np.array_equal(np.concatenate([s.speech_times for s in stretches]), speech_times)
    assert [0, *(s.end for s in stretches)] == [*(s.start for s in stretches), duration]
    assert len(stretches) == 1 or min(s.speech_seconds for s in stretches) >= MIN_STRETCH_SECONDS
    assert not any(is_speech[int(s.start / VAD_WINDOW_SECONDS)] for s in stretches[1:])


@pytest.mark.parametrize("languages", [("de", "en"), ("en", "en", "zh"), ("en", "zh", "de", "en")])
def test_whisper_window_with_language_change_is_not_translated(languages):
    samples = make_audio(*languages)
    transcript = transcribe_window(create_whisper_transcriber(FakeWhisper()), samples)
    assert_sentences(transcript, languages)
    expected_starts = [start for _, start in find_sentences(samples)]
    assert sorted({word.start for word in transcript.words}) == pytest.approx(expected_starts)


@pytest.mark.parametrize(
    ("languages", "is_final"), [(["en"] * 8, True), (["en", "de", "zh"], False)]
)
def test_single_language_or_partial_decode_costs_one_pass(languages, is_final):
    whisper = FakeWhisper()
    transcribe_window(create_whisper_transcriber(whisper), make_audio(*languages), is_final)
    assert (whisper.pass_count, whisper.detection_count) == (1, 0)


def test_uncertain_stretch_detections_are_limited_and_keep_first_pass():
    whisper = FakeWhisper(probability=0.6)
    samples = make_audio(*["en", "de"] * 6, seconds=2)
    transcript = transcribe_window(create_whisper_transcriber(whisper), samples)
    assert (transcript.languages, transcript.is_language_certain) == (("en",), False)
    assert (whisper.pass_count, whisper.detection_count) == (1, MAX_STRETCHES)


def test_uncertain_language_of_fallback_pass_is_replaced_by_window_language():
    whisper = FakeWhisper()
    recognize_window = whisper.recognize_window

    async def recognize_with_extra_language(samples, options, draft):
        hypothesis = await recognize_window(samples, options, draft)
        hypothesis.transcript.add_languages([] if options.language else ["la"])
        return hypothesis

    whisper.recognize_window = recognize_with_extra_language
    transcript = transcribe_window(create_whisper_transcriber(whisper), make_audio("en", "en"))
    assert_sentences(transcript, ["en", "en"])


@pytest.mark.parametrize(
    ("seconds", "detections", "expected"),
    [
        (2, [{"en": 0.9, "de": 0.09, "hr": 0.01}], ["hr", "en"]),
        (4, [{"bs": 0.85, "hr": 0.15}], ["hr", "hr"]),
        (4, [{"en": 0.5, "la": 0.499, "hr": 0.001}], ["hr", None]),
        (2, [{"en": 0.5, "la": 0.499, "hr": 0.001}], ["hr", "hr"]),
        (2, [{"la": 0.5, "en": 0.4, "hr": 0.1}, {"en": 0.99, "hr": 0.01}], ["hr", "en", "en"]),
        (4, [{"en": 0.85}, {}], ["hr", "hr", "hr"]),
    ],
)
def test_stretch_gets_new_language_only_if_window_language_is_improbable(
    seconds, detections, expected
):
    stretches = [Stretch(0, seconds, np.arange(0, seconds, VAD_WINDOW_SECONDS))] * len(expected)
    assert select_stretch_languages("hr", stretches, dict(enumerate(detections, 1))) == expected


def test_stretch_outside_candidates_is_not_reported():
    transcriber = create_whisper_transcriber(FakeWhisper())
    samples = make_audio("en", "zh", "de")
    transcript = transcribe_window(transcriber, samples, candidate_languages=("en", "de"))
    assert transcript.languages == ("en", "de")


@pytest.mark.parametrize(
    ("seconds", "probability", "expected"), [(0.5, 0.9, "en"), (0.5, 0.99, "zh"), (3, 0.9, "zh")]
)
def test_uncertain_window_gets_language_of_earlier_window(seconds, probability, expected):
    whisper = FakeWhisper()
    transcriber = create_whisper_transcriber(whisper)
    transcribe_window(transcriber, make_audio("en"))
    whisper.probability = probability
    assert_sentences(transcribe_window(transcriber, make_audio("zh", seconds=seconds)), [expected])


@pytest.mark.parametrize("omits_speech", [False, True])
@pytest.mark.parametrize(
    ("languages", "allow_fallback_model"),
    [
        (("de", "en", "en"), False),
        (("de", "en", "en"), True),
        (("en", "en", "zh"), True),
        (("zh", "zh", "de"), True),
    ],
)
def test_routed_window_keeps_every_language(router, languages, allow_fallback_model, omits_speech):
    transcript = route_window(
        router,
        FakeParakeet(omits_speech),
        FakeWhisper(),
        make_audio(*languages),
        allow_fallback_model=allow_fallback_model,
    )
    assert_sentences(transcript, languages)


def test_routed_window_in_one_language_runs_no_fallback_model(router):
    parakeet, whisper = FakeParakeet(omits_speech=True), FakeWhisper()
    route_window(router, parakeet, whisper, make_audio(*["de"] * 8), allow_fallback_model=True)
    assert (parakeet.pass_count, whisper.pass_count, whisper.detection_count) == (1, 0, 0)


@pytest.mark.parametrize(
    ("spoken", "options", "expected_languages", "expected_fallback_passes"),
    [
        ("zh", {"candidate_languages": ("en", "de")}, {"en", "de"}, 0),
        ("de", {"candidate_languages": ("en", "fr")}, {"en", "fr"}, 0),
        ("en", {"language": "zh"}, {"zh"}, 1),
    ],
)
def test_router_selects_only_requested_languages(
    router, spoken, options, expected_languages, expected_fallback_passes
):
    parakeet, whisper = FakeParakeet(omits_speech=False), FakeWhisper()
    samples = make_audio(spoken)
    transcript = route_window(
        router, parakeet, whisper, samples, allow_fallback_model=True, **options
    )
    assert transcript.language in expected_languages
    assert whisper.pass_count == expected_fallback_passes


@pytest.mark.parametrize(
    ("candidates", "expected_language", "expected_passes"),
    [
        ((), "zh", 1),
        (("en", "zh"), "zh", 1),
        (("en", "de"), "de", 3),
        (("en", "de", "fr", "es", "it", "pt"), "de", 1 + MAX_FORCED_PASSES),
    ],
)
def test_generated_language_outside_candidates_is_replaced_by_best_candidate(
    candidates, expected_language, expected_passes
):
    qwen = FakeQwen()
    transcriber = RestrictingTranscriber(wrap_recognizer(qwen))
    transcript = transcribe_window(transcriber, make_audio("de"), candidate_languages=candidates)
    assert (transcript.language, qwen.pass_count) == (expected_language, expected_passes)
