"""How `EngineLiveSession` reports the failures of a model's streams."""

from types import SimpleNamespace

import pytest

from cuda_cache.recovery import OutOfDeviceMemoryError
from models.stream import Stream
from models.types import DecodeOptions, Transcript
from server.engine.live_session import EngineLiveSession
from server.ipc import messages
from tests.support.data import make_silence

CHANNEL_ID = 1
FAULTS = ["raise in open", "fail in open", "raise in feed", "fail in feed"]


class FakeStream(Stream):
    """Its prompt is one of FAULTS. With any other prompt, it waits for the test to end it."""

    backlog_samples = 0

    def feed(self, pcm, is_last=False):
        self.inject_fault("feed")

    def inject_fault(self, method_name):
        if self.options.prompt == f"raise in {method_name}":
            raise RuntimeError("injected")
        if self.options.prompt == f"fail in {method_name}":
            self.fail(RuntimeError("injected"))


class SessionHarness:
    def __init__(self):
        self.replies, self.streams = [], []
        loaded, traffic = SimpleNamespace(models={"fake": self}), SimpleNamespace(sample_count=0)
        self.session = EngineLiveSession(CHANNEL_ID, self.record_reply, loaded, traffic)

    def record_reply(self, reply):
        if not isinstance(reply, messages.Progress):
            self.replies.append(reply)

    def open_stream(self, options, listener, is_live):
        stream = FakeStream(options, listener, is_live)
        stream.inject_fault("open")
        self.streams.append(stream)
        return stream

    def send_command(self, command_type, *args):
        self.session.handle_command(command_type(CHANNEL_ID, *args))

    def send_audio(self, prompt=""):
        self.send_command(messages.Configure, "fake", DecodeOptions(prompt=prompt), None)
        self.session.append_audio(messages.Audio(CHANNEL_ID, make_silence(0.1).tobytes()))

    def send_turn(self, prompt=""):
        self.send_audio(prompt)
        self.send_command(messages.Commit, None)

    def get_reply_names(self):
        return [type(reply).__name__ for reply in self.replies]


@pytest.mark.parametrize("fault", FAULTS)
def test_failure_of_open_turn_is_reported_once_after_its_commit(fault):
    harness = SessionHarness()
    harness.send_audio(fault)
    harness.send_turn(fault)
    assert all(stream.lease.is_released for stream in harness.streams)
    harness.send_turn()
    harness.streams[-1].complete(Transcript())
    assert harness.get_reply_names() == ["Committed", "TurnFailed", "Committed", "Completed"]
    assert [reply.turn_index for reply in harness.replies] == [0, 0, 1, 1]


@pytest.mark.parametrize("fault", FAULTS)
def test_many_queued_turns_fail_in_order_before_session_finishes(fault, monkeypatch):
    monkeypatch.setattr("models.batching.isolation.log.disabled", True)
    harness, turn_count = SessionHarness(), 400
    for prompt in ["", *[fault] * (turn_count - 1)]:
        harness.send_turn(prompt)
    harness.send_command(messages.Finish)
    harness.streams[0].fail(OutOfDeviceMemoryError())
    *failures, finished = harness.replies[turn_count:]
    assert [failure.turn_index for failure in failures] == list(range(turn_count))
    assert [failure.error.is_retryable for failure in failures[:2]] == [True, False]
    assert isinstance(finished, messages.Finished)


def test_failure_of_cleared_turn_is_not_reported():
    harness = SessionHarness()
    harness.send_audio("fail in feed")
    harness.send_command(messages.Clear)
    assert harness.get_reply_names() == ["Cleared"]
