"""Authentication, origin checks and input limits, on a running server."""

import contextlib
import os
import socket
import stat
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.support.clients import RealtimeClient, encode_audio, encode_wav
from tests.support.data import (
    get_test_checkpoint,
    load_test_clips,
    make_silence,
    make_synthetic_audio,
)
from tests.support.server import Server

API_KEY = "s3cret-7f3a"
UPLOAD_PATH = "/v1/audio/transcriptions"
REPOSITORY_ROOT = Path(__file__).parents[2]
HLS_TEMPLATE = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
FFCONCAT_TEMPLATE = "ffconcat version 1.0\nfile {}\n"


@pytest.fixture(scope="module")
def authenticated_server():
    limits = {"max_upload": "1MB", "max_file_seconds": 600}
    with Server(get_test_checkpoint("nemotron-en"), key=API_KEY, **limits) as server:
        yield server


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("working_directory")


@pytest.fixture(scope="module")
def anonymous_server(working_directory):
    env = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    with contextlib.chdir(working_directory):
        server = Server(get_test_checkpoint("nemotron-en"), env=env)
    with server:
        yield server


@pytest.mark.parametrize(
    "headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": API_KEY}]
)
def test_every_endpoint_except_health_requires_key(authenticated_server, headers):
    expected_statuses = {UPLOAD_PATH: 401, "/v1/models": 401, "/metrics": 401, "/health": 200}
    for path, expected_status in expected_statuses.items():
        response = httpx.get(authenticated_server.url + path, headers=headers)
        assert response.status_code == expected_status
    with (
        pytest.raises(InvalidStatus, match="401"),
        RealtimeClient(authenticated_server, additional_headers=headers),
    ):
        pass


def test_key_in_subprotocol_is_accepted_from_any_origin(authenticated_server):
    origin = "https://app.example"

    def connect_as_browser(key):
        subprotocols = ["realtime", f"openai-insecure-api-key.{key}"]
        return RealtimeClient(authenticated_server, subprotocols=subprotocols, origin=origin)

    with connect_as_browser(API_KEY) as client:
        assert client.socket.subprotocol == "realtime"
    with pytest.raises(InvalidStatus, match="401"), connect_as_browser("wrong"):
        pass
    preflight_headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    response = httpx.options(authenticated_server.url + UPLOAD_PATH, headers=preflight_headers)
    assert response.status_code == 200


@pytest.mark.parametrize(
    ("key", "content_length", "expected_status"), [("wrong", 1000, 401), (API_KEY, 10**7, 413)]
)
def test_upload_is_rejected_before_body_is_sent(
    authenticated_server, key, content_length, expected_status
):
    request_head = (
        f"POST {UPLOAD_PATH} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        f"Content-Type: multipart/form-data; boundary=x\r\nContent-Length: {content_length}\r\n\r\n"
    )
    address = ("127.0.0.1", httpx.URL(authenticated_server.url).port)
    with socket.create_connection(address, timeout=10) as connection:
        connection.sendall(request_head.encode())
        assert connection.recv(12) == b"HTTP/1.1 %d" % expected_status


def test_chunked_upload_over_size_limit_gets_413(authenticated_server):
    part_head = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    response = authenticated_server.http.post(
        UPLOAD_PATH,
        content=iter([part_head, *[bytes(100_000)] * 11]),
        headers={"Content-Type": "multipart/form-data; boundary=x"},
    )
    assert response.status_code == 413


def test_small_file_over_duration_limit_gets_400(authenticated_server):
    response = authenticated_server.post(encode_wav(make_silence(3600), format="FLAC"))
    assert response.status_code == 400
    assert "limit of 600 s" in response.text


def test_oversized_frame_closes_only_its_session(authenticated_server):
    with RealtimeClient(authenticated_server) as client, pytest.raises(ConnectionClosed):
        client.socket.send(bytes(22 << 20))
        assert client.wait_for_event("error")["error"]["code"] == "invalid_frame"
        client.read_until_closed()
    assert authenticated_server.is_healthy()


def test_log_contains_no_key_prompt_or_transcript(authenticated_server):
    clip, spoken_word, prompt = load_test_clips()[4], "yankee", "Marlborough"
    response = authenticated_server.post(clip.path.read_bytes(), prompt=prompt)
    assert spoken_word in response.json()["text"]
    with RealtimeClient(authenticated_server) as client:
        client.configure()
        assert spoken_word in client.transcribe_turn(clip.samples)["transcript"]
    assert not any(secret in authenticated_server.log for secret in (API_KEY, spoken_word, prompt))


def test_server_without_key_accepts_only_its_own_origin(anonymous_server):
    def get_status(origin, **headers):
        response = anonymous_server.http.get("/v1/models", headers={"Origin": origin, **headers})
        return response.status_code

    assert get_status(anonymous_server.url) == 200
    for origin in ("https://app.example", "http://127.0.0.1:1", "null"):
        assert get_status(origin) == 403
    assert get_status("http://rebound.example", Host="rebound.example") == 403
    with (
        pytest.raises(InvalidStatus, match="403"),
        RealtimeClient(anonymous_server, origin="https://app.example"),
    ):
        pass


def test_engine_socket_directory_is_accessible_only_to_owner(anonymous_server):
    connections = anonymous_server.get_engine_process().net_connections("unix")
    [socket_path] = {Path(connection.laddr) for connection in connections if connection.laddr}
    assert stat.S_IMODE(socket_path.parent.stat().st_mode) == 0o700


def test_uploaded_playlist_cannot_open_file_or_url(anonymous_server, working_directory):
    private_file = working_directory / "private.ts"
    private_file.write_bytes(encode_audio(make_synthetic_audio(32_000), "mpegts", "aac"))
    assert anonymous_server.post(private_file.read_bytes()).status_code == 200
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        playlists = [
            # Only `protocol_whitelist` stops this one: FFmpeg detects ffconcat from its content,
            # and resolves relative paths in the server's working directory.
            FFCONCAT_TEMPLATE.format(private_file.name),
            # FFmpeg's own checks reject these too: ffconcat allows no URL by default, and HLS is
            # detected only if the input has a file extension, which is not passed to FFmpeg.
            FFCONCAT_TEMPLATE.format(url),
            HLS_TEMPLATE.format(url),
            HLS_TEMPLATE.format(private_file),
        ]
        for playlist in playlists:
            assert anonymous_server.post(playlist.encode()).status_code == 400, playlist
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
