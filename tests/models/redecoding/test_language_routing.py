"""Routes windows between two fake recognizers, with the real text language identifier."""

import numpy as np
import pytest

from cuda_cache.arena import CapacityRequest
from cuda_cache.device import Device
from cuda_cache.memory import MemoryManager
from models.batching.traffic_class import TrafficClass
from models.config import DEVICE_PROFILES
from models.context import ModelContext
from models.redecoding.interface import Hypothesis
from models.redecoding.language_routing import FallbackModel, LanguageRouter
from models.redecoding.redecoder import Redecoder
from models.redecoding.window_transcriber import WindowTranscriber
from models.types import SAMPLE_RATE, DecodeOptions, Token, Transcript, Word
from tests.models.redecoding.test_stream import AUDIO, FakeVad
from tests.support.model_harness import RecordingListener

ENGLISH = "What do I care for food?"
GERMAN = "Dieses Sediment war nötig, um Strände zu bilden."
GIBBERISH = "Guadalhu, for the time, don't tell you."  # which the text identifier takes for English
FALLBACK_TEXT = "广州 市 房地产"
HIGH_LOGPROB, LOW_LOGPROB = -0.05, -0.8
CHINESE_AUDIO = {"zh": 0.95, "ja": 0.03, "en": 0.02}
ENGLISH_AUDIO = {"en": 0.95, "de": 0.03, "zh": 0.02}
AMBIGUOUS_AUDIO = {"en": 0.35, "zh": 0.33, "ja": 0.32}


class FakeRecognizer:
    """Outputs `text` for any audio. Every token has the id `token_id` and `logprob`."""

    may_skip_speech = False

    def __init__(self, text, logprob, token_id):
        self.text = text
        self.token = Token(token_id, b"", logprob)
        self.drafts = []

    async def recognize_window(self, samples, options, draft):
        self.drafts.append(list(draft))
        words = [Word(f" {text}", 0, 0, [self.token]) for text in self.text.split()]
        transcript = Transcript(words=words, language=options.language)
        return Hypothesis(transcript=transcript, tokens=[self.token.id])


class FakeDetector:
    def __init__(self, probabilities):
        self.probabilities = probabilities
        self.durations = []  # of each call's audio, in seconds

    async def detect_language(self, samples):
        self.durations.append(len(samples) / SAMPLE_RATE)
        return self.probabilities


class RoutingHarness:
    def __init__(self, router, text, logprob, probabilities):
        self.primary = FakeRecognizer(text, logprob, token_id=1)
        self.fallback = FakeRecognizer(FALLBACK_TEXT, HIGH_LOGPROB, token_id=2)
        self.detector = FakeDetector(probabilities)
        router.fallback = FallbackModel(
            detector=self.detector,
            transcriber=WindowTranscriber(self.fallback, vad=FakeVad(), decode_fallback=True),
        )
        context = ModelContext(
            memory=MemoryManager(Device()).create_scope("fake"),
            profile=DEVICE_PROFILES["cpu"],
            stream_capacity=CapacityRequest(1),
        )
        self._redecoder = Redecoder(
            self.primary,
            context=context,
            vad=FakeVad(),
            decode_fallback=False,
            language_router=router,
        )
        self._queue = self._redecoder.partial_decode_queue
        self._queue.pool.resize(1)
        self.listener = RecordingListener()

    def transcribe_file(self, samples, allow_fallback_model=True, **options):
        """Return the text and the language."""
        options = DecodeOptions(allow_fallback_model=allow_fallback_model, **options)
        self._redecoder.open_stream(options, self.listener, False).feed(samples.tobytes(), True)
        return self.listener.final.text, self.listener.final.language

    def open_live_stream(self):
        options = DecodeOptions(allow_fallback_model=True)
        self.stream = self._redecoder.open_stream(options, self.listener, True)

    def feed_seconds(self, seconds):
        """Run one partial decode for each second, and return the text of all deltas so far."""
        for _ in range(seconds):
            self.stream.feed(get_speech(1).tobytes())
            while self._queue.waiting[TrafficClass.LIVE]:
                assert self._queue.try_grant(self._queue.waiting[TrafficClass.LIVE].popleft())
        assert self.listener.error is None
        return "".join(self.listener.deltas).strip()


def get_speech(seconds):
    return AUDIO[: seconds * SAMPLE_RATE]


@pytest.fixture(scope="module")
def router():
    return LanguageRouter(["de", "en", "fr"])


@pytest.mark.parametrize(("text", "expected_language"), [(ENGLISH, "en"), (GERMAN, "de")])
def test_confident_transcript_gets_text_language_without_detection(router, text, expected_language):
    harness = RoutingHarness(router, text, HIGH_LOGPROB, CHINESE_AUDIO)
    assert harness.transcribe_file(get_speech(5)) == (text, expected_language)
    assert harness.detector.durations == harness.fallback.drafts == []


@pytest.mark.parametrize(
    ("text", "logprob", "seconds", "probabilities", "expected"),
    [
        (GIBBERISH, LOW_LOGPROB, 5, CHINESE_AUDIO, (FALLBACK_TEXT, "zh")),
        (GIBBERISH, LOW_LOGPROB, 5, AMBIGUOUS_AUDIO, (FALLBACK_TEXT, "zh")),
        ("", HIGH_LOGPROB, 5, CHINESE_AUDIO, (FALLBACK_TEXT, "zh")),
        ("Ciao.", HIGH_LOGPROB, 1, CHINESE_AUDIO, (FALLBACK_TEXT, "zh")),
        (ENGLISH, LOW_LOGPROB, 5, ENGLISH_AUDIO, (ENGLISH, "en")),
        ("Nine.", HIGH_LOGPROB, 1, {"tr": 0.7, "en": 0.2, "de": 0.1}, ("Nine.", "en")),
    ],
)
def test_uncertain_transcript_is_routed_by_audio_language(
    router, text, logprob, seconds, probabilities, expected
):
    harness = RoutingHarness(router, text, logprob, probabilities)
    assert harness.transcribe_file(get_speech(seconds)) == expected


def test_silence_runs_no_model(router):
    harness = RoutingHarness(router, GIBBERISH, LOW_LOGPROB, CHINESE_AUDIO)
    assert harness.transcribe_file(np.zeros(SAMPLE_RATE, np.int16)) == ("", None)
    assert harness.detector.durations == harness.primary.drafts == []


@pytest.mark.parametrize(
    ("text", "logprob", "options", "expected_language"),
    [
        (GERMAN, HIGH_LOGPROB, {"allow_fallback_model": False}, "de"),
        (GIBBERISH, LOW_LOGPROB, {"allow_fallback_model": False}, None),
        ("Thank you.", HIGH_LOGPROB, {"allow_fallback_model": False}, None),
        (GIBBERISH, LOW_LOGPROB, {"language": "fr"}, "fr"),
    ],
)
def test_explicit_model_or_language_never_uses_fallback(
    router, text, logprob, options, expected_language
):
    harness = RoutingHarness(router, text, logprob, CHINESE_AUDIO)
    assert harness.transcribe_file(get_speech(5), **options) == (text, expected_language)
    assert harness.detector.durations == []


@pytest.mark.parametrize(
    ("logprob", "expected_durations"), [(HIGH_LOGPROB, []), (LOW_LOGPROB, [2])]
)
def test_supported_language_emits_delta_at_second_partial_decode(
    router, logprob, expected_durations
):
    harness = RoutingHarness(router, ENGLISH, logprob, ENGLISH_AUDIO)
    harness.open_live_stream()
    assert harness.feed_seconds(2) == "What do I care for"
    harness.feed_seconds(8)
    assert harness.detector.durations == expected_durations


def test_unsupported_language_emits_only_fallback_deltas(router):
    harness = RoutingHarness(router, GIBBERISH, LOW_LOGPROB, CHINESE_AUDIO)
    harness.open_live_stream()
    assert harness.feed_seconds(4) == "广州 市"
    assert (len(harness.primary.drafts), harness.detector.durations) == (2, [2])
    assert harness.fallback.drafts == [[], [2], [2]]
    harness.stream.feed(b"", is_last=True)
    assert harness.feed_seconds(0) == harness.listener.final.text == FALLBACK_TEXT


def test_ambiguous_language_withholds_deltas_and_backs_off_detection(router):
    harness = RoutingHarness(router, GIBBERISH, LOW_LOGPROB, AMBIGUOUS_AUDIO)
    harness.open_live_stream()
    assert harness.feed_seconds(20) == ""
    assert harness.detector.durations == [2, 4, 8, 16]


def test_route_is_selected_again_for_next_window(router):
    harness = RoutingHarness(router, ENGLISH, HIGH_LOGPROB, CHINESE_AUDIO)
    harness.open_live_stream()
    harness.feed_seconds(30)
    harness.primary.text, harness.primary.token = GIBBERISH, Token(1, b"", LOW_LOGPROB)
    assert "Guadalhu" not in harness.feed_seconds(4)
    assert harness.fallback.drafts[-1] == [2]
