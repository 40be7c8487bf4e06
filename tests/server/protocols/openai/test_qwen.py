"""Qwen3-ASR through the API, with and without a forced aligner."""

import pytest

from tests.support.checkpoints import make_random_qwen
from tests.support.clients import RealtimeClient, encode_wav
from tests.support.data import (
    concatenate_clips,
    get_test_checkpoint,
    load_test_clips,
    normalize_words,
)
from tests.support.server import Server

WORD_TIMESTAMP_FIELDS = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}


def test_word_timestamps_without_aligner_get_400_naming_the_flag(server):
    audio = load_test_clips()[0].path.read_bytes()
    response = server.post(audio, model="qwen3-asr", **WORD_TIMESTAMP_FIELDS)
    assert response.status_code == 400
    assert "--aligner" in response.json()["error"]["message"]


def test_segments_without_aligner_are_bounded_by_pauses(server):
    clips = load_test_clips()[:5] * 3
    samples, clip_offsets = concatenate_clips(clips, gap=1.0)
    response = server.post(encode_wav(samples), model="qwen3-asr", response_format="verbose_json")
    body = response.json()
    assert body["language"] == "english"
    for segment, clip, offset in zip(body["segments"], clips, clip_offsets, strict=True):
        _, first_word_start, _ = clip.entry["words"][0]
        assert normalize_words(segment["text"]) == normalize_words(clip.text)
        assert segment["start"] == pytest.approx(offset + first_word_start, abs=0.2)
        assert segment["end"] == pytest.approx(offset + clip.entry["seconds"], abs=0.2)


def test_each_consecutive_turn_equals_its_file_transcript(server):
    with RealtimeClient(server) as client:
        client.configure(model="qwen3-asr", language="Chinese")
        for clip in load_test_clips()[5:9]:
            response = server.post(clip.path.read_bytes(), model="qwen3-asr", language="zh")
            file_text = response.json()["text"]
            assert client.transcribe_turn(clip.samples)["transcript"] == file_text
            assert normalize_words(file_text) == normalize_words(clip.entry["text_zh"])


def test_aligner_gives_word_timestamps_only_for_supported_languages(tmp_path):
    make_random_qwen(tmp_path, get_test_checkpoint("qwen3-asr"), layers=(1, 1), aligner=True)
    clip = load_test_clips()[4]
    audio = clip.path.read_bytes()
    with Server(get_test_checkpoint("qwen3-asr"), aligner=tmp_path) as server:
        words = server.post(audio, **WORD_TIMESTAMP_FIELDS).json()["words"]
        error = server.post(audio, language="th", **WORD_TIMESTAMP_FIELDS).json()["error"]
    timestamps = [timestamp for word in words for timestamp in (word["start"], word["end"])]
    assert [word["word"] for word in words] == clip.text.split()
    assert timestamps == sorted(timestamps)
    assert "cannot time speech in `th`" in error["message"]
