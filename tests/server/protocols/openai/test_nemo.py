"""Compares a served `.nemo` checkpoint with the tokens that NeMo decoded from it."""

import numpy as np
import pytest

from tests.support.clients import RealtimeClient, encode_wav
from tests.support.data import NEMO_HYBRID, load_test_clips
from tests.support.server import Server

UNKNOWN_TOKEN_ID, BLANK_TOKEN_ID = 0, 48  # neither has text


@pytest.fixture(params=["rnnt", "ctc"])
def decoder_type(request):
    return request.param


@pytest.fixture
def nemo_server(request, decoder_type):
    if decoder_type == "rnnt":  # the default
        yield request.getfixturevalue("server")
    else:
        with Server(NEMO_HYBRID, head=decoder_type) as server:
            yield server


def test_each_decoder_matches_nemo_tokens_and_streams_deltas(nemo_server, decoder_type):
    reference = np.load(NEMO_HYBRID.with_suffix(".npz"))
    # NeMo's input is not speech, so the VAD would discard it unless speech follows.
    samples = np.append(reference["samples"], load_test_clips()[3].samples)
    fields = {"model": "hybrid", "language": "de", "response_format": "verbose_json"}
    segments = nemo_server.post(encode_wav(samples), **fields).json()["segments"]
    token_ids = [token_id for segment in segments for token_id in segment["tokens"]]
    expected_ids = [
        token_id
        for token_id in reference[f"{decoder_type}/13"]
        if token_id not in (UNKNOWN_TOKEN_ID, BLANK_TOKEN_ID)
    ]
    assert expected_ids
    assert token_ids[: len(expected_ids)] == expected_ids

    with RealtimeClient(nemo_server) as client:
        client.configure(model="hybrid")
        transcript = client.transcribe_turn(samples)["transcript"]
    assert transcript
    assert transcript == "".join(event["delta"] for event in client.get_events("delta"))
