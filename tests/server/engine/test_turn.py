"""Which turns receive the end of the previous turn as context."""

import pytest

from models.stream import Stream
from models.types import SAMPLE_RATE, DecodeOptions
from server.engine.turn import MAX_CONTEXT_GAP_SAMPLES, Turn
from tests.support.data import make_silence
from tests.support.model_harness import RecordingListener


class FakeStream(Stream):
    backlog_samples = 0

    def feed(self, pcm, is_last=False):
        self.trailing_samples = make_silence(1)


class FakeModel:
    open_stream = FakeStream


MODEL = FakeModel()


def start_turn(context, start_position, model=MODEL, language=None):
    options = DecodeOptions(language=language)
    turn = Turn(index=0, start_position=start_position, model=model, options=options)
    turn.start_stream(RecordingListener(), context)
    return turn


@pytest.mark.parametrize(
    ("ends_at_pause", "gap_samples", "changes", "expected"),
    [
        (True, MAX_CONTEXT_GAP_SAMPLES, {}, True),
        (True, MAX_CONTEXT_GAP_SAMPLES + 1, {}, False),
        (False, 0, {}, False),
        (True, 0, {"model": FakeModel()}, False),
        (True, 0, {"language": "de"}, False),
    ],
)
def test_turn_gets_context_only_after_short_pause_with_same_settings(
    ends_at_pause, gap_samples, changes, expected
):
    previous = start_turn(None, 0)
    previous.end_position, previous.ends_at_pause = SAMPLE_RATE, ends_at_pause
    turn = start_turn(previous.get_context(), SAMPLE_RATE + gap_samples, **changes)
    assert (turn.stream.preceding_samples is previous.stream.trailing_samples) == expected
