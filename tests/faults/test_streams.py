"""Clients that disconnect, send too fast, or send invalid input.

KEEL_TEST_CHURN=10000 turns the first test into a soak test with that many streams.
"""

import contextlib
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed

from tests.support.clients import PCM_16K, RealtimeClient, encode_wav
from tests.support.data import (
    concatenate_clips,
    get_test_checkpoint,
    load_test_clips,
    make_silence,
    normalize_words,
)
from tests.support.disconnects import IMMEDIATE_DISCONNECTS, TIMEOUT_DISCONNECTS, connect_with_retry
from tests.support.server import Server, wait_until

INCLUDE_WORDS = ["item.input_audio_transcription.words"]


@pytest.fixture(scope="module")
def shared_server():
    models = get_test_checkpoint("nemotron-en"), get_test_checkpoint("qwen3-asr")
    limits = {"max_streams": 4, "max_files": 3, "stream_idle_seconds": 2, "upload_idle_seconds": 1}
    with Server(*models, front_ends=1, **limits) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(shared_server.is_idle)
    assert "Traceback" not in shared_server.log


def transcribe_words(server):
    """Return the words of two turns. Leaked stream state would change their times or scores."""
    with connect_with_retry(server) as client:
        client.configure(vad=True, include=INCLUDE_WORDS)
        client.send_audio(concatenate_clips(load_test_clips()[3:5])[0])
        client.finish()
    return [event["words"] for event in client.get_events("completed")]


def get_processed_seconds(server):
    return server.get_metric("keel_audio_seconds_total")


def test_every_type_of_disconnect_releases_all_stream_state(server):
    stream_count = int(os.environ.get("KEEL_TEST_CHURN", 200))
    expected_words = transcribe_words(server)
    samples = load_test_clips()[5].samples[:24_000]
    timed_out_clients = []

    def run_stream(index):
        client = connect_with_retry(server)
        client.configure(vad=index % 3 == 0, model="qwen3-asr" if index % 5 == 0 else "nemotron-en")
        client.send_audio(samples, size=48_000)  # one frame, so most disconnects occur in mid-step
        if index % 100 < len(TIMEOUT_DISCONNECTS):
            TIMEOUT_DISCONNECTS[index % 100](client)
            timed_out_clients.append(client)
        else:
            IMMEDIATE_DISCONNECTS[index % len(IMMEDIATE_DISCONNECTS)](client)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_stream, range(stream_count)))
    wait_until(server.is_idle)
    assert len(expected_words) == 2
    assert transcribe_words(server) == expected_words
    for client in timed_out_clients:
        client.socket.close()


def test_killed_frontend_closes_and_releases_its_streams(server):
    expected_words = transcribe_words(server)
    clients = [connect_with_retry(server) for _ in range(4)]
    for client in clients:
        client.configure()
        client.send_audio(load_test_clips()[3].samples)
        client.wait_for_event("delta")
    [frontend] = set(server.get_child_processes()) - {server.get_engine_process()}
    frontend.kill()
    for client in clients:
        with pytest.raises(ConnectionClosed):
            client.read_until_closed()
    assert transcribe_words(server) == expected_words


class RepeatingSender(threading.Thread):
    """Sends `frame` up to `max_frames` times without a pause, until the connection closes."""

    def __init__(self, client, frame, max_frames):
        super().__init__(daemon=True)
        self._client = client
        self._frame = frame
        self._max_frames = max_frames
        self.sent_count = 0

    def run(self):
        with contextlib.suppress(ConnectionClosed):
            while self.sent_count < self._max_frames:
                self._client.socket.send(self._frame)
                self.sent_count += 1


def test_client_faster_than_real_time_is_throttled_without_blocking_others(server):
    clip = load_test_clips()[3]
    initial_seconds = get_processed_seconds(server)
    with (
        RealtimeClient(server, close_timeout=0.2) as fast_client,
        RealtimeClient(server) as other_client,
    ):
        fast_client.configure()
        frame = concatenate_clips(load_test_clips()[:8])[0].tobytes()
        RepeatingSender(fast_client, frame, max_frames=100).start()  # 3,500 s of audio
        other_client.configure()
        transcript = other_client.transcribe_turn(clip.samples)["transcript"]
        assert normalize_words(transcript) == normalize_words(clip.text)
        for _ in range(200):
            fast_client.wait_for_event("delta")
        accepted_seconds = get_processed_seconds(server) - initial_seconds
        with contextlib.suppress(TimeoutError):  # drain the events that arrived in the meantime
            while True:
                fast_client.receive_event(timeout=0)
        fast_client.socket.socket.shutdown(socket.SHUT_RDWR)
    transcribed_seconds = fast_client.get_events("delta")[-1]["audio_end_ms"] / 1000
    assert accepted_seconds - transcribed_seconds < 600


def test_ping_is_answered_behind_eleven_minutes_of_untranscribed_audio(server):
    engine = server.get_engine_process()
    with RealtimeClient(server) as client:
        client.configure()
        engine.suspend()
        try:
            client.send_audio(make_silence(11 * 60), size=32_000, binary=False)
            assert client.socket.ping().wait(60)
        finally:
            engine.resume()


def test_idle_timeout_sends_final_transcript_of_open_turn_before_close(server):
    clip = load_test_clips()[3]
    with RealtimeClient(server) as client:
        client.update(format=PCM_16K, turn_detection=None)
        client.send_audio(clip.samples)
        assert client.wait_for_event("completed")["transcript"] == clip.text
        assert client.wait_for_event("error")["error"]["code"] == "session_expired"
        with pytest.raises(ConnectionClosed, match="1000"):
            client.read_until_closed()


def test_client_that_never_reads_is_disconnected_although_it_keeps_sending(server):
    session = {"audio": {"input": {"transcription": {"prompt": "x" * 16_000}}}}
    frame = json.dumps({"type": "session.update", "session": session})
    with RealtimeClient(server, max_queue=1, close_timeout=0.2) as non_reading_client:
        sender = RepeatingSender(non_reading_client, frame, max_frames=20_000)
        sender.start()
        wait_until(lambda: sender.sent_count > 256)
        wait_until(server.is_idle)
        non_reading_client.socket.socket.shutdown(socket.SHUT_RDWR)


def start_raw_upload(server, content, content_length=None):
    """Post `content`, and return the open socket. A larger `content_length` stalls the upload."""
    body = (
        b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%s\r\n--x--\r\n'
    ) % content
    headers = (
        "POST /v1/audio/transcriptions HTTP/1.1\r\n"
        "Host: localhost\r\n"
        "Content-Type: multipart/form-data; boundary=x\r\n"
        f"Content-Length: {content_length or len(body)}\r\n\r\n"
    )
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    connection.sendall(headers.encode() + body)
    return connection


@pytest.fixture(scope="module")
def three_hour_file():
    return encode_wav(make_silence(3 * 3600), format="FLAC").getvalue()


def test_long_file_does_not_block_short_file_and_aborts_on_disconnect(server, three_hour_file):
    clip = load_test_clips()[3]
    initial_seconds = get_processed_seconds(server)
    with start_raw_upload(server, three_hour_file):
        wait_until(lambda: get_processed_seconds(server) > initial_seconds)
        assert server.post(clip.path.read_bytes()).json()["text"] == clip.text
    wait_until(server.is_idle)
    assert get_processed_seconds(server) - initial_seconds < 2 * 3600


def test_upload_over_max_files_gets_429_and_stalled_uploads_time_out(server):
    connections = [start_raw_upload(server, b"RIFF", content_length=10_000) for _ in range(3)]
    wait_until(lambda: server.get_metric("keel_files_active") == 3)
    response = server.post(encode_wav(make_silence(1)))
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    for connection in connections:
        with connection:
            assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 400")


JSON_SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=9)
)
VALID_FIELD_VALUES = st.sampled_from(
    ["qwen3-asr", "nemotron-en", "en", "zh", "audio/pcmu", "server_vad", 8000, 0, 1, INCLUDE_WORDS]
)
FIELD_VALUES = VALID_FIELD_VALUES | st.recursive(JSON_SCALARS, st.lists, max_leaves=3)
AUDIO_INPUT_FIELDS = {
    "format": ["type", "rate"],
    "transcription": ["model", "language", "languages", "prompt", "keywords"],
    "turn_detection": ["type", "threshold", "prefix_padding_ms", "silence_duration_ms"],
}
AUDIO_INPUTS = st.fixed_dictionaries(
    {},
    optional={
        name: st.dictionaries(st.sampled_from(keys), FIELD_VALUES, max_size=2)
        | st.none()
        | FIELD_VALUES
        for name, keys in AUDIO_INPUT_FIELDS.items()
    },
)
# An integer stands for that many bytes of speech, a dict for a JSON event, and a str for itself.
CLIENT_MESSAGES = st.one_of(
    st.integers(0, 70_000),
    st.integers(20_000, 70_000),
    st.sampled_from(["commit", "clear", "append"]).map(
        lambda event_type: {"type": f"input_audio_buffer.{event_type}"}
    ),
    AUDIO_INPUTS.map(
        lambda audio_input: {"type": "session.update", "session": {"audio": {"input": audio_input}}}
    ),
    st.dictionaries(st.sampled_from(["type", "event_id", "audio", "session"]), FIELD_VALUES),
    st.text(),
)


def encode_message(message, speech_pcm):
    if isinstance(message, int):
        return speech_pcm[:message]
    return json.dumps(message) if isinstance(message, dict) else message


def get_item_ids(client, event_type):
    return [event["item_id"] for event in client.get_events(event_type)]


def has_pending_items(client):
    return len(client.get_events("completed")) < len(client.get_events("committed"))


def test_arbitrary_message_sequence_completes_every_committed_item(server):
    speech_pcm = concatenate_clips(load_test_clips()[:2])[0].tobytes()

    @settings(max_examples=150)
    @given(st.lists(CLIENT_MESSAGES, min_size=4, max_size=14))
    def check_session(messages):
        with connect_with_retry(server) as client:
            for message in messages:
                client.socket.send(encode_message(message, speech_pcm))
            client.send("clear")
            clear_count = 1 + messages.count({"type": "input_audio_buffer.clear"})
            while len(client.get_events("cleared")) < clear_count or has_pending_items(client):
                client.receive_event(timeout=30)
        assert get_item_ids(client, "completed") == get_item_ids(client, "committed")
        assert all(event["error"]["type"] != "server_error" for event in client.get_events("error"))

    check_session()


FORM_FIELD_NAMES = [
    "model",
    "language",
    "languages[]",
    "prompt",
    "keywords[]",
    "hotwords",
    "response_format",
    "stream",
    "file",
    "timestamp_granularities[]",
    "temperature",
    "include[]",
]
FORM_VALUES = (
    st.sampled_from(["qwen3-asr", "zh", "true", "verbose_json", "srt", "word", "logprobs", "nan"])
    | st.text()
    | st.binary()
)


def test_arbitrary_form_never_gets_status_500(server):
    audio = load_test_clips()[0].path.read_bytes()
    truncated_files = st.integers(0, len(audio)).map(lambda byte_count: audio[:byte_count])

    @settings(max_examples=150)
    @given(
        st.dictionaries(st.sampled_from(FORM_FIELD_NAMES), FORM_VALUES, max_size=3),
        st.just(audio) | truncated_files | st.binary(),
    )
    def check_form(fields, content):
        file_fields = {name: value for name, value in fields.items() if isinstance(value, bytes)}
        text_fields = {name: value for name, value in fields.items() if name not in file_fields}
        response = server.http.post(
            "/v1/audio/transcriptions", data=text_fields, files={"file": content} | file_fields
        )
        assert response.status_code in (200, 400, 404)

    check_form()
