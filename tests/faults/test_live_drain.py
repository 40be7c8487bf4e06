"""A shutdown while a live client is far ahead of the engine."""

import contextlib
import re

import pytest
from websockets.exceptions import ConnectionClosed

from models.types import SAMPLE_RATE
from tests.support.clients import RealtimeClient
from tests.support.data import concatenate_clips, get_test_checkpoint, load_test_clips
from tests.support.server import Server


def test_sigterm_after_burst_transcribes_backlog_or_reports_its_duration():
    clip, turn_count = load_test_clips()[3], 33
    samples, _ = concatenate_clips([clip])
    assert turn_count * len(samples) > 120 * SAMPLE_RATE
    with Server(get_test_checkpoint("nemotron-en")) as server, RealtimeClient(server) as client:
        client.configure()
        for _ in range(turn_count):
            client.send("commit")  # the first has no audio, and the last turn stays open
            client.send_audio(samples)
        server.process.terminate()
        with contextlib.suppress(ConnectionClosed):
            while True:
                client.receive_event()
        assert server.process.wait(60) == 0
    transcripts = [event["transcript"] for event in client.get_events("completed")]
    _, *errors = client.get_events("error")
    assert transcripts == [clip.text] * len(transcripts)
    if len(transcripts) == turn_count:
        assert (errors, client.socket.close_code) == ([], 1001)
    else:  # the machine is too slow for the drain timeout
        reported_seconds = float(re.search(r"([\d.]+) s of", errors[0]["error"]["message"])[1])
        expected_seconds = (turn_count - len(transcripts)) * len(samples) / SAMPLE_RATE
        assert reported_seconds == pytest.approx(expected_seconds, abs=0.01)
        assert client.socket.close_code == 1011
