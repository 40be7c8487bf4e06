"""The `channels` field, through a server."""

import json

import numpy as np
import pytest

from models.types import SAMPLE_RATE
from tests.support.clients import encode_wav
from tests.support.data import make_call, normalize_words

WORD_FIELDS = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}


@pytest.mark.parametrize("model", ["nemotron-en", "qwen3-asr"])
@pytest.mark.parametrize(("overlap_seconds", "echo_gain"), [(1, 0), (-0.6, 0.2)])
def test_call_with_overlap_or_echo_reads_as_conversation(server, model, overlap_seconds, echo_gain):
    samples, turns = make_call(overlap_seconds, echo_gain)
    body = server.post(encode_wav(samples), model=model).json()
    assert normalize_words(body["text"]) == normalize_words(" ".join(text for _, text in turns))
    assert body["usage"]["seconds"] == pytest.approx(len(samples) / SAMPLE_RATE, abs=1e-3)


def test_call_has_channel_in_words_and_segments(server):
    samples, turns = make_call()
    body = server.post(encode_wav(samples), model="nemotron-en", **WORD_FIELDS).json()
    expected = [(channel, word) for channel, text in turns for word in normalize_words(text)]
    for items, key in [(body["words"], "word"), (body["segments"], "text")]:
        actual = [(item["channel"], word) for item in items for word in normalize_words(item[key])]
        assert actual == expected
    assert body["duration"] == pytest.approx(len(samples) / SAMPLE_RATE, abs=1e-3)


def test_streamed_call_has_channel_in_each_delta(server):
    samples, turns = make_call()
    lines = server.post(encode_wav(samples), model="nemotron-en", stream="true").text.splitlines()
    *deltas, done = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert [(delta["channel"], normalize_words(delta["delta"])) for delta in deltas] == [
        (channel, normalize_words(text)) for channel, text in turns
    ]
    assert "".join(delta["delta"] for delta in deltas) == done["text"]


@pytest.mark.parametrize(
    ("channels", "expected"), [("auto", {"absent"}), ("mix", {"absent"}), ("separate", {0, 1})]
)
def test_identical_channels_have_channel_only_if_separated(server, channels, expected):
    samples = make_call()[0][: 4 * SAMPLE_RATE, 0]
    file = encode_wav(np.stack([samples, samples], 1))
    body = server.post(file, model="nemotron-en", channels=channels, **WORD_FIELDS).json()
    assert {item.get("channel", "absent") for item in body["words"] + body["segments"]} == expected
