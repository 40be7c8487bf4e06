"""Serves the CPU's default models with their real weights, and sends requests that name neither."""

import pytest

from models.config import DEVICE_PROFILES
from models.types import SAMPLE_RATE
from tests.support.clients import RealtimeClient, encode_wav
from tests.support.data import load_speech_clips, load_test_clips, normalize_words
from tests.support.server import Server, wait_until

PARAKEET, WHISPER = DEVICE_PROFILES["cpu"].default_models


@pytest.fixture(scope="module")
def default_server():
    with Server(device="cpu") as server:
        yield server
        wait_until(server.is_idle)


def test_lone_word_gets_parakeet_text_and_detected_language(default_server):
    [clip] = [clip for clip in load_test_clips() if clip.text.startswith("delta")]
    _, _, end_seconds = clip.entry["words"][0]
    audio = encode_wav(clip.samples[: int(end_seconds * SAMPLE_RATE)]).read()
    routed = default_server.post(audio, include="logprobs").json()
    named = default_server.post(audio, include="logprobs", model=PARAKEET).json()
    assert normalize_words(routed["text"]) == ["delta"]
    assert routed["logprobs"] == named["logprobs"]
    assert (routed["languages"], named["languages"]) == ([{"code": "en"}], [])


def test_speech_without_language_gets_model_that_supports_it(default_server):
    german, chinese = load_speech_clips("de")[0], load_speech_clips("zh")[0]
    body = default_server.post(german.path.read_bytes(), response_format="verbose_json").json()
    assert body["language"] == "german"
    assert normalize_words(body["text"]) == normalize_words(german.text)
    expected_text = default_server.post(chinese.path.read_bytes(), model=WHISPER).json()["text"]
    with RealtimeClient(default_server) as client:
        client.configure(model="whisper-1")
        completed = client.transcribe_turn(chinese.samples)
    assert (completed["transcript"], completed["languages"]) == (expected_text, [{"code": "zh"}])
