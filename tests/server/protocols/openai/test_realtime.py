"""`/v1/realtime`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import soxr
from openai.types.realtime import ConversationItemInputAudioTranscriptionDeltaEvent as DeltaEvent
from websockets.exceptions import InvalidStatus

from tests.support.clients import PCM_16K, RealtimeClient, encode_audio, get_event_type
from tests.support.data import (
    WHISPER_TINY_NAME,
    concatenate_clips,
    get_external_data_path,
    load_speech_clip,
    load_test_clips,
    make_silence,
    normalize_words,
)
from tests.support.server import wait_until

INCLUDE_WORDS = "item.input_audio_transcription.words"
INCLUDE_LOGPROBS = "item.input_audio_transcription.logprobs"
SDK_CHECK_COUNT = 12


def assert_transcripts_match(transcripts, clips):
    expected = [normalize_words(clip.text) for clip in clips]
    assert [normalize_words(transcript) for transcript in transcripts] == expected


@pytest.mark.parametrize("model", [WHISPER_TINY_NAME, "nemotron-en", "nemotron-3.5", "qwen3-asr"])
def test_openai_sdk_checks_pass(server, model):
    script = get_external_data_path("checks/clients.py")
    is_whisper = model == WHISPER_TINY_NAME
    clip = load_speech_clip("1688-142285-0002") if is_whisper else load_test_clips()[8]
    # Qwen3-ASR has word timestamps only with an aligner.
    skip_flags = ["--skip=file_verbose_json"] if model == "qwen3-asr" else []
    command = [sys.executable, script, server.url, model, clip.path, clip.text, *skip_flags]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    assert f"{SDK_CHECK_COUNT - len(skip_flags)} passed, 0 failed" in report


@pytest.mark.parametrize("model", ["nemotron-en", "nemotron-3.5"])
def test_transcripts_and_deltas_are_complete_for_any_frame_size(server, model):
    frame_sizes = (333, 640, 5120, 10**6, 4801)

    def run_session(index):
        clips = load_test_clips()[index :: len(frame_sizes)]
        with RealtimeClient(server) as client:
            client.configure(model=model)
            for clip in clips:  # without waiting for results, so that turns queue up
                client.send_audio(clip.samples, frame_sizes[index], binary=index % 2 == 1)
                client.send("commit")
            assert_transcripts_match(client.finish(), clips)
        item_ids = [
            event["item_id"]
            for event in client.events
            if get_event_type(event) in ("delta", "completed")
        ]
        assert item_ids == sorted(item_ids)
        for completed in client.get_events("completed"):
            deltas = [
                event["delta"]
                for event in client.get_events("delta")
                if event["item_id"] == completed["item_id"]
            ]
            assert "".join(deltas) == completed["transcript"]

    with ThreadPoolExecutor(len(frame_sizes)) as pool:
        list(pool.map(run_session, range(len(frame_sizes))))


def test_server_vad_finds_same_turns_for_any_frame_size(server):
    clips, leading_silence_seconds = load_test_clips()[:5], 7
    speech, clip_offsets = concatenate_clips(clips, gap=1.5)
    clip_offsets += leading_silence_seconds
    samples = np.concatenate([make_silence(leading_silence_seconds), speech])
    samples = soxr.resample(samples, 16_000, 24_000)
    query = "?intent=transcription&model=nemotron-en?intent=transcription"  # as Pipecat sends it
    turn_boundaries = []
    for frame_size in (961, 2400, 10**7):
        with RealtimeClient(server, query) as client:
            client.update(include=[INCLUDE_WORDS])
            client.send_audio(samples, frame_size, binary=False)
            assert_transcripts_match(client.finish(), clips)
        starts_ms = [event["audio_start_ms"] for event in client.get_events("speech_started")]
        ends_ms = [event["audio_end_ms"] for event in client.get_events("speech_stopped")]
        turn_boundaries.append((starts_ms, ends_ms))
        turns = zip(clips, clip_offsets, starts_ms, client.get_events("completed"))
        for clip, offset, start_ms, completed in turns:
            _, word_start, word_end = clip.entry["words"][0]
            assert offset + word_start - 0.45 < start_ms / 1000 < offset + word_start
            assert offset + word_start < completed["words"][0]["start"] < offset + word_end + 0.4
    assert turn_boundaries[0] == turn_boundaries[1] == turn_boundaries[2]


def test_delta_arrives_before_commit_with_consumed_audio_position(server):
    with RealtimeClient(server) as client:
        client.configure(model="nemotron-en")
        client.send_audio(load_test_clips()[4].samples[:32_000])
        event = client.wait_for_event("delta")
    assert event["delta"] == "yankee"
    assert 750 <= event["audio_end_ms"] <= 2000


@pytest.mark.parametrize("model", ["nemotron-3.5", "qwen3-asr"])
def test_each_delta_has_logprobs_of_its_own_tokens_only_if_included(server, model):
    samples = load_test_clips()[4].samples
    with RealtimeClient(server) as client:
        client.configure(model=model)
        client.transcribe_turn(samples)
        assert {"logprobs" in event for event in client.get_events("delta")} == {False}
        client.events.clear()
        client.configure(include=[INCLUDE_LOGPROBS])
        client.transcribe_turn(samples)
    assert client.get_events("delta")
    for event in map(DeltaEvent.model_validate, client.get_events("delta")):
        token_bytes = b"".join(bytes(entry.bytes) for entry in event.logprobs)
        assert token_bytes.decode().split() == event.delta.split()
        assert all(entry.logprob <= 0 for entry in event.logprobs)


def test_commit_ends_turn_under_server_vad(server):
    clip = load_test_clips()[2]
    with RealtimeClient(server) as client:
        client.configure(vad=True, model="nemotron-en")
        assert_transcripts_match([client.transcribe_turn(clip.samples)["transcript"]], [clip])
        assert client.transcribe_turn(make_silence(1))["transcript"] == ""


def test_disabling_vad_keeps_buffered_audio(server):
    clip = load_test_clips()[2]
    with RealtimeClient(server, "?model=nemotron-en") as client:
        client.update(format=PCM_16K, turn_detection={"threshold": 1})
        client.send_audio(clip.samples[:20_000])
        client.update(turn_detection=None)
        transcript = client.transcribe_turn(clip.samples[20_000:])["transcript"]
    assert_transcripts_match([transcript], [clip])


def test_clear_discards_only_uncommitted_audio(server):
    first_clip, cleared_clip, last_clip = load_test_clips()[1:4]
    with RealtimeClient(server) as client:
        client.configure(model="nemotron-en")
        for clip, command in (
            (first_clip, "commit"),
            (cleared_clip, "clear"),
            (last_clip, "commit"),
        ):
            client.send_audio(clip.samples)
            client.send(command)
        client.wait_for_event("cleared")
        assert_transcripts_match(client.finish(), [first_clip, last_clip])
    first_commit, last_commit = client.get_events("committed")
    assert last_commit["previous_item_id"] == first_commit["item_id"]


def test_model_and_language_update_applies_to_next_turn(server):
    clip = load_test_clips()[3]
    with RealtimeClient(server) as client:
        client.configure(model="nemotron-en")
        assert client.transcribe_turn(clip.samples)["transcript"] == clip.text
        client.update(transcription={"model": "nemotron-3.5", "language": "zh"})
        completed = client.transcribe_turn(clip.samples)
    assert completed["transcript"] == clip.entry["text_zh"]
    assert completed["languages"] == [{"code": "zh"}]


def test_session_update_keeps_absent_fields(server):
    with RealtimeClient(server) as client:
        client.update(transcription={"language": "de"}, turn_detection={"type": "semantic_vad"})
        client.update(turn_detection={"silence_duration_ms": 350, "eagerness": "high"})
        client.wait_for_event("updated")
        audio_input = client.wait_for_event("updated")["session"]["audio"]["input"]
    assert audio_input["transcription"] == {"model": WHISPER_TINY_NAME, "language": "de"}
    assert audio_input["format"] == {"type": "audio/pcm", "rate": 24000}
    assert list(audio_input["turn_detection"].values()) == ["server_vad", 0.5, 300, 350]


def test_beta_update_event_applies_beta_fields(server):
    clip = load_test_clips()[2]
    session = {
        "input_audio_format": "g711_ulaw",
        "input_audio_transcription": {"model": "qwen3-asr"},
        "turn_detection": None,
    }
    with RealtimeClient(server) as client:
        client.send("transcription_session.update", session=session)
        assert client.wait_for_event("updated")["type"] == "transcription_session.updated"
        audio = encode_audio(clip.samples, "mulaw", "pcm_mulaw", rate=8000, layout="mono")
        completed = client.transcribe_turn(np.frombuffer(audio, np.uint8))
    assert completed["usage"]["seconds"] == pytest.approx(len(clip.samples) / 16_000, abs=1)
    assert not client.get_events("speech_started")


def test_container_bytes_get_error_in_any_turn_and_are_discarded(server):
    clip = load_test_clips()[2]
    files = {
        "WebM": encode_audio(clip.samples, "webm", "libopus"),
        "WAV": encode_audio(clip.samples, "wav", "pcm_s16le"),  # too large for the fast path
    }
    with RealtimeClient(server) as client:
        client.configure(model="nemotron-en")
        for name, content in files.items():
            client.send_audio(np.frombuffer(content, np.uint8), len(content), binary=name == "WAV")
            error = client.wait_for_event("error")["error"]
            assert (error["code"], name in error["message"]) == ("invalid_audio", True)
            assert client.transcribe_turn(clip.samples)["transcript"] == clip.text


def test_server_vad_completes_turn_when_audio_stops_after_last_word(server):
    clip = load_test_clips()[0]
    _, _, last_word_end = clip.entry["words"][-1]
    with RealtimeClient(server) as manual, RealtimeClient(server) as automatic:
        for client in (manual, automatic):
            client.configure(vad=client is automatic, model="nemotron-en")
            client.send_audio(clip.samples[: int(last_word_end * 16_000)])
        assert automatic.wait_for_event("completed")["transcript"] == clip.text
        assert manual.finish() == []
    assert len(automatic.get_events("speech_stopped")) == 1


@pytest.mark.parametrize(
    ("model", "has_vad"), [("gpt-live-transcribe", False), ("whisper-1", True)]
)
def test_default_turn_detection_depends_on_model_alias(server, model, has_vad):
    with RealtimeClient(server) as client:
        client.update(transcription={"model": model})
        audio_input = client.wait_for_event("updated")["session"]["audio"]["input"]
    assert bool(audio_input["turn_detection"]) == has_vad


@pytest.mark.parametrize(
    ("event_type", "fields", "expected_code"),
    [
        ("commit", {}, "input_audio_buffer_commit_empty"),
        ("append", {"audio": "not base64!"}, "invalid_event"),
        ("response.create", {}, "invalid_event"),
        ("session.update", {"session": 3}, "invalid_event"),
        ("session.update", {"session": {"x": "y" * 600_000}}, "invalid_value"),
        ("session.update", {"session": {"audio": 3}}, "invalid_value"),
        (
            "session.update",
            {"session": {"audio": {"input": {"format": {"rate": 1}}}}},
            "invalid_value",
        ),
    ],
)
def test_invalid_event_gets_error_and_session_continues(server, event_type, fields, expected_code):
    with RealtimeClient(server) as client:
        client.configure()
        client.send(event_type, **fields, event_id="client-event")
        error = client.wait_for_event("error")["error"]
        assert (error["code"], error["event_id"]) == (expected_code, "client-event")
        assert client.transcribe_turn(make_silence(0.2))["transcript"] == ""


def test_unknown_model_gets_404_before_upgrade(server):
    with pytest.raises(InvalidStatus, match="404"), RealtimeClient(server, "?model=unknown"):
        pass


def test_server_at_stream_limit_answers_429_until_a_client_disconnects(server):
    with ExitStack() as stack:
        clients = [stack.enter_context(RealtimeClient(server)) for _ in range(8)]
        with pytest.raises(InvalidStatus) as rejection, RealtimeClient(server):
            pass
        response = rejection.value.response
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert b"limit of 8 streams" in response.body
        clients[0].socket.close()
        wait_until(lambda: server.get_metric("keel_streams_active") == 7)
        stack.enter_context(RealtimeClient(server)).wait_for_event("created")


def test_server_vad_detects_speech_at_very_low_amplitude(server):
    clip, peak_amplitude = load_test_clips()[11], 60
    samples = np.rint(clip.samples * (peak_amplitude / abs(clip.samples).max())).astype(np.int16)
    with RealtimeClient(server) as client:
        client.configure(vad=True, include=[INCLUDE_LOGPROBS], model="qwen3-asr")
        client.send_audio(np.append(samples, make_silence(1)), 10**6)
        assert_transcripts_match([" ".join(client.finish())], [clip])
    assert all(entry["logprob"] <= 0 for entry in client.get_events("completed")[0]["logprobs"])
