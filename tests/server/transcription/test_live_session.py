import pytest

from models.types import SAMPLE_RATE, Transcript
from server.ipc import messages
from server.ipc.errors import EngineUnavailableError
from server.transcription import live_events, live_sender, live_session
from server.transcription.errors import IdleTimeoutError
from server.transcription.live_sender import CREDIT_SECONDS, MAX_PENDING_CREDIT_REQUESTS
from server.transcription.live_session import EndReason
from tests.server.transcription.live_harness import SessionHarness, make_config
from tests.support.data import make_silence

CREDITED_SECONDS = CREDIT_SECONDS * (MAX_PENDING_CREDIT_REQUESTS + 1)


@pytest.fixture
def harness():
    with SessionHarness() as harness:
        yield harness


def append_silence(harness, seconds):
    for audio_slice in harness.session.split_audio(make_silence(seconds).tobytes()):
        harness.session.append_audio(audio_slice)


def get_sent_seconds(harness):
    return sum(len(audio.pcm) for audio in harness.get_requests(messages.Audio)) / 2 / SAMPLE_RATE


def complete_turn(harness, seconds):
    sample_count = seconds * SAMPLE_RATE
    harness.deliver_reply(messages.Completed, 0, Transcript(), 0, sample_count)
    harness.deliver_reply(messages.Progress, sample_count)


def test_input_beyond_credit_is_spooled_and_sent_in_order_after_grant(harness):
    append_silence(harness, CREDITED_SECONDS + 2)
    harness.session.commit()
    append_silence(harness, 1)
    harness.advance_time(1)
    assert get_sent_seconds(harness) == CREDITED_SECONDS
    assert not harness.session.sender.is_full

    harness.client.requests.clear()
    harness.deliver_reply(messages.CreditGrant)
    request_names = [type(request).__name__ for request in harness.client.requests]
    assert request_names == ["Audio", "Audio", "Commit", "Audio"]


def test_frames_of_one_sample_are_merged_and_flushed_by_commit(harness):
    for _ in range(1000):
        harness.session.append_audio(b"ab")
    harness.session.commit()
    frames = [audio.pcm for audio in harness.get_requests(messages.Audio)]
    assert frames == [b"ab" * 80] * 12 + [b"ab" * 40]
    assert isinstance(harness.client.requests[-1], messages.Commit)


def test_new_keyword_lists_are_rate_limited_and_none_is_dropped(harness):
    keyword_lists = [(f"{index}" * 200,) * 70 for index in range(10)]
    harness.client.requests.clear()
    for keywords in keyword_lists:
        harness.session.configure(make_config(keywords=keywords))
    assert len(harness.client.requests) == 3
    harness.advance_time(2 * live_sender.MAX_KEYWORD_LIST_INTERVAL_SECONDS)
    assert len(harness.client.requests) == 5
    harness.advance_time(20)
    assert [request.options.keywords for request in harness.client.requests] == keyword_lists


def test_update_that_changes_only_sample_rate_does_not_reach_engine(harness):
    for sample_rate in (8000, 24000) * 10:
        harness.session.configure(make_config(sample_rate=sample_rate))
    assert len(harness.client.requests) == 1


def test_delta_emits_event_in_milliseconds_and_records_one_latency(harness):
    append_silence(harness, 1)
    harness.deliver_reply(
        messages.Delta, turn_index=2, text="one", position=8000, partial_text=" tw"
    )
    assert harness.events == [
        live_events.TextDelta(turn_index=2, text="one", partial_text=" tw", audio_end_ms=500)
    ]
    assert len(harness.client.unreported_latencies) == 1


@pytest.mark.parametrize("backlog", ["audio", "committed turn"])
def test_session_that_waits_for_engine_is_not_idle(harness, backlog):
    append_silence(harness, CREDIT_SECONDS if backlog == "audio" else 1)
    if backlog == "committed turn":
        harness.deliver_reply(messages.Committed, turn_index=0)
    harness.advance_time(3.5 * harness.idle_timeout)
    if backlog == "audio":
        harness.deliver_reply(messages.CreditGrant)
    else:
        complete_turn(harness, 1)
    harness.advance_time(harness.idle_timeout - 1)
    assert not harness.get_requests(messages.Finish)
    harness.advance_time(2)
    assert harness.get_requests(messages.Finish)


def test_idle_session_ends_only_after_its_final_transcript(harness):
    append_silence(harness, 2)
    harness.advance_time(2 * harness.idle_timeout)
    assert harness.get_requests(messages.Finish)
    assert harness.session_end is None
    complete_turn(harness, 2)
    harness.deliver_reply(messages.Finished)
    assert harness.session_end.reason is EndReason.IDLE_TIMEOUT
    assert isinstance(harness.session_end.error, IdleTimeoutError)


def test_client_that_never_reads_fails_at_idle_timeout_with_its_spooled_seconds(harness):
    harness.session.sender.set_paused(True)
    append_silence(harness, 3)
    harness.advance_time(harness.idle_timeout + 1)
    assert harness.session_end.reason is EndReason.FAILED
    assert harness.session_end.untranscribed_samples == 3 * SAMPLE_RATE


def test_drain_accepts_audio_in_transit_before_it_finishes(harness):
    harness.draining.set()
    harness.reader.has_unread_input = True
    harness.advance_time(1)
    append_silence(harness, 3)
    harness.reader.has_unread_input = False
    harness.advance_time(1)
    assert get_sent_seconds(harness) == 3
    assert isinstance(harness.client.requests[-1], messages.Finish)


@pytest.mark.parametrize(
    ("late_seconds", "expected_reason"), [(0.5, EndReason.FINISHED), (2, EndReason.FAILED)]
)
def test_drain_reports_over_one_second_of_late_audio(harness, late_seconds, expected_reason):
    harness.draining.set()
    harness.advance_time(1)
    append_silence(harness, late_seconds)
    harness.deliver_reply(messages.Finished)
    assert get_sent_seconds(harness) == 0
    assert harness.session_end.reason is expected_reason


def test_drain_timeout_reports_untranscribed_seconds(harness):
    append_silence(harness, 120)
    harness.draining.set()
    complete_turn(harness, 10)
    harness.advance_time(live_session.SESSION_DRAIN_TIMEOUT_SECONDS + 1)
    assert harness.session_end.reason is EndReason.FAILED
    assert isinstance(harness.session_end.error, EngineUnavailableError)
    assert harness.session_end.describe_untranscribed_audio() == (
        "110.00 s of received audio, starting at 10.00 s, were not transcribed."
    )


def test_channel_error_ends_session_and_suppresses_later_events(harness):
    harness.deliver_reply(messages.ChannelError, is_retryable=True)
    harness.deliver_reply(messages.Cleared)
    assert harness.session_end.reason is EndReason.FAILED
    assert isinstance(harness.session_end.error, EngineUnavailableError)
    assert harness.events == []
