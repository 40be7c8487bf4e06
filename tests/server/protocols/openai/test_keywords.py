"""Keyword boosting. The test checkpoint makes no errors on clean clips, so these add noise."""

import itertools
from collections import Counter

import openai
import pytest

from models.types import SAMPLE_RATE
from server.commands.bench.wer import compute_wer
from tests.support.clients import RealtimeClient, encode_wav
from tests.support.data import add_noise, get_test_checkpoint, load_test_clips, normalize_words
from tests.support.server import Server

MODEL = "nemotron-en"
KEYWORDS_AT_LIMIT = ["k" * 200] * 70  # 14,000 characters


@pytest.fixture(scope="module")
def shared_server():
    """Most of the checkpoint's words are one token, which the default weight barely boosts."""
    with Server(get_test_checkpoint(MODEL), keyword_weight=3.25) as server:
        yield server


@pytest.fixture(scope="module")
def clip():
    return load_test_clips()[11]


@pytest.fixture(scope="module")
def noisy_samples(clip):
    return add_noise(clip.samples, snr=3, seed=11)


@pytest.fixture(scope="module")
def keywords(clip):
    """200 keywords: distractors, followed by the words of the clip."""
    distractors = ("x" + "".join(letters) for letters in itertools.product("aeiouz", repeat=3))
    spoken_words = sorted(set(normalize_words(clip.text)))
    return [*itertools.islice(distractors, 200 - len(spoken_words)), *spoken_words]


def compute_clip_wer(clip, hypothesis):
    return compute_wer(Counter([(clip.text, hypothesis)]))


def transcribe_file(server, samples, keywords):
    transcriptions = server.openai.audio.transcriptions
    return transcriptions.create(file=encode_wav(samples), model=MODEL, keywords=keywords).text


def test_keywords_reduce_wer_of_file(server, clip, noisy_samples, keywords):
    baseline = transcribe_file(server, noisy_samples, [])
    boosted = transcribe_file(server, noisy_samples, keywords)
    assert compute_clip_wer(clip, boosted) < compute_clip_wer(clip, baseline)


def test_keywords_reduce_wer_of_stream_and_apply_mid_turn(server, clip, noisy_samples, keywords):
    def transcribe_turn(initial_keywords, updated_keywords):
        client.configure(model=MODEL, keywords=initial_keywords)
        client.send_audio(noisy_samples[: 2 * SAMPLE_RATE])
        client.wait_for_event("delta")
        client.configure(keywords=updated_keywords)
        return client.transcribe_turn(noisy_samples[2 * SAMPLE_RATE :])["transcript"]

    def get_last_words(text):
        """Return words that are spoken several seconds after the update."""
        return normalize_words(text)[-10:]

    with RealtimeClient(server) as client:
        baseline, boosted = transcribe_turn([], []), transcribe_turn(keywords, keywords)
        assert compute_clip_wer(clip, boosted) < compute_clip_wer(clip, baseline)
        assert get_last_words(boosted) != get_last_words(baseline)
        assert get_last_words(transcribe_turn([], keywords)) == get_last_words(boosted)
        assert get_last_words(transcribe_turn(keywords, [])) == get_last_words(baseline)


def test_file_accepts_keywords_up_to_character_limit(server):
    clip = load_test_clips()[0]
    text = transcribe_file(server, clip.samples, KEYWORDS_AT_LIMIT)
    assert normalize_words(text) == normalize_words(clip.text)
    with pytest.raises(openai.BadRequestError, match="at most 14000 characters") as error:
        transcribe_file(server, clip.samples, [*KEYWORDS_AT_LIMIT, "k"])
    assert error.value.param == "keywords"


def test_update_over_character_limit_keeps_previous_keywords(server):
    clip = load_test_clips()[0]
    with RealtimeClient(server) as client:
        client.configure(model=MODEL, keywords=KEYWORDS_AT_LIMIT)
        client.update(transcription={"keywords": [*KEYWORDS_AT_LIMIT, "k"]})
        assert "at most 14000 characters" in client.wait_for_event("error")["error"]["message"]
        session = client.configure()
        assert session["audio"]["input"]["transcription"]["keywords"] == KEYWORDS_AT_LIMIT
        transcript = client.transcribe_turn(clip.samples)["transcript"]
    assert normalize_words(transcript) == normalize_words(clip.text)
