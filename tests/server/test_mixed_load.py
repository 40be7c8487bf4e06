"""Every kind of client at once, against each family under default settings."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import httpx
import pytest

from tests.support import disconnects
from tests.support.checkpoints import make_random_parakeet
from tests.support.clients import RealtimeClient, encode_wav
from tests.support.data import (
    NEMO_HYBRID,
    WHISPER_TINY,
    concatenate_clips,
    get_test_checkpoint,
    load_test_clips,
    normalize_words,
)
from tests.support.server import Server, wait_until

SEED = 14
TRAINED_CHECKPOINTS = ("nemotron-en", "nemotron-3.5", "qwen3-asr")
WORD_TIMESTAMPS = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}


@pytest.fixture(params=[*TRAINED_CHECKPOINTS, "whisper", "nemo", "parakeet"])
def family(request):
    return request.param


@pytest.fixture
def default_server(family, tmp_path):
    sources = {"whisper": WHISPER_TINY, "nemo": NEMO_HYBRID, "parakeet": tmp_path}
    source = sources.get(family) or get_test_checkpoint(family)
    if family == "parakeet":
        make_random_parakeet(source)
    # Random weights have near-ties everywhere, so only fp32 gives repeatable text.
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} if family in ("nemo", "parakeet") else None
    with Server(source, env=env) as server:
        yield server


def transcribe_file(server, samples, **fields):
    response = server.post(encode_wav(samples), **fields)
    assert response.status_code == 200, response.text
    return normalize_words(response.json()["text"])


def transcribe_stream(server, samples, **settings):
    with disconnects.connect_with_retry(server) as client:
        client.configure(**settings)
        client.send_audio(samples)
        client.send("commit")
        return normalize_words(client.wait_for_event("completed")["transcript"])


def abandon_stream(server, samples, disconnect):
    client = disconnects.connect_with_retry(server)
    client.configure(vad=True)
    client.send_audio(samples)
    disconnect(client)


def abandon_file(server, samples):
    with pytest.raises(httpx.TimeoutException):
        server.http.post(
            "/v1/audio/transcriptions",
            files={"file": encode_wav(samples)},
            timeout=httpx.Timeout(120, read=0.001),
        )


def make_requests(server, family, rng):
    """Pairs of a request function and the reference text of its audio."""
    clips = load_test_clips()[:9]
    # Qwen has segment times, but no word times without an aligner.
    timestamps = {"response_format": "verbose_json"} if family == "qwen3-asr" else WORD_TIMESTAMPS
    requests = []
    for fields in ({}, {}, {}, timestamps, timestamps, {"keywords[]": ["tango", "zulu"]}):
        clip = rng.choice(clips)
        requests.append((partial(transcribe_file, server, clip.samples, **fields), clip.text))
    for fields in ({}, timestamps):
        parts = rng.choices(clips[5:], k=10)
        text = " ".join(part.text for part in parts)
        requests.append(
            (partial(transcribe_file, server, concatenate_clips(parts)[0], **fields), text)
        )
    for settings in (
        {},
        {"keywords": ["radio"]},
        {"include": ["item.input_audio_transcription.words"]},
    ):
        clip = rng.choice(clips)
        requests.append((partial(transcribe_stream, server, clip.samples, **settings), clip.text))
    return requests


def run_after_delay(request, delay):
    time.sleep(delay)
    return request()


def test_concurrent_clients_get_the_same_transcripts_as_sequential_clients(default_server, family):
    server, rng = default_server, random.Random(SEED)
    requests, references = zip(*make_requests(server, family, rng))
    if family in TRAINED_CHECKPOINTS:
        expected = [normalize_words(text) for text in references]
    else:
        expected = [request() for request in requests]
    long_audio = concatenate_clips(load_test_clips())[0]
    abandoned = [
        partial(abandon_stream, server, long_audio[:100_000], end)
        for end in disconnects.IMMEDIATE_DISCONNECTS
    ]
    everything = [*requests, *abandoned, partial(abandon_file, server, long_audio)]
    delays = [rng.uniform(0, 0.2) for _ in everything]

    with ExitStack() as stack, ThreadPoolExecutor(len(everything)) as pool:
        idle_clients = [stack.enter_context(RealtimeClient(server)) for _ in range(2)]
        actual = list(pool.map(run_after_delay, everything, delays))
        assert all(client.finish() == [] for client in idle_clients)

    assert actual[: len(expected)] == expected
    assert any(expected)
    wait_until(server.is_idle)
    assert server.get_metric("keel_engine_restarts_total") == 0
    assert "ERROR" not in server.log
