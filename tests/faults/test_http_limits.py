"""Clients that send HTTP without end, too slowly or not at all, on a running server."""

import contextlib
import errno
import http.client
import json
import os
import select
import socket

import httpx
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as connect_websocket

from tests.support.clients import RealtimeClient, encode_wav
from tests.support.data import get_test_checkpoint, load_test_clips, make_silence
from tests.support.server import Server, wait_until

MAX_FILES = 3
MAX_FLOOD_BYTES = 32 << 20  # more than the kernel buffers on loopback
UPLOAD_HEAD = (
    b"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: localhost\r\n"
    b"Content-Type: multipart/form-data; boundary=x\r\n"
)
CHUNKED_HEAD = UPLOAD_HEAD + b"Transfer-Encoding: chunked\r\n\r\n"
LARGE_UPLOAD_HEAD = UPLOAD_HEAD + b"Content-Length: 1000000000\r\n\r\n"
FILE_PART_HEAD = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
LARGE_FIELD = b'--x\r\nContent-Disposition: form-data; name="a"\r\n\r\n%b\r\n' % (b"a" * 60_000)


@pytest.fixture(scope="module")
def shared_server():
    checkpoint = get_test_checkpoint("nemotron-en")
    with Server(checkpoint, front_ends=1, max_files=MAX_FILES, allowed_hosts="keel") as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(shared_server.is_idle)
    assert "Traceback" not in shared_server.log


@pytest.fixture(scope="module")
def clip():
    return load_test_clips()[3]


@pytest.fixture
def connect(server):
    """Yield a function that opens a connection and sends its argument."""
    address = ("127.0.0.1", httpx.URL(server.url).port)
    with contextlib.ExitStack() as cleanup:

        def connect(data=b""):
            connection = cleanup.enter_context(socket.create_connection(address, timeout=60))
            connection.sendall(data)
            return connection

        yield connect


def read_response(connection):
    """Return the status and the JSON body of the next response."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)


def is_readable(connection):
    return bool(select.select([connection], [], [], 0)[0])


def encode_upload(content):
    body = FILE_PART_HEAD + content + b"\r\n--x--\r\n"
    return UPLOAD_HEAD + b"Content-Length: %d\r\n\r\n" % len(body) + body


@contextlib.contextmanager
def limit_frontend_resource(server, resource, soft_limit):
    [frontend] = set(server.get_child_processes()) - {server.get_engine_process()}
    original_limits = frontend.rlimit(resource)
    frontend.rlimit(resource, (soft_limit, original_limits[1]))
    try:
        yield
    finally:
        frontend.rlimit(resource, original_limits)


ENDLESS_REQUESTS = {  # prefix, repeated data, expected status, expected message
    "request line": (b"GET /", b"a", 431, "32 KiB"),
    "header value": (UPLOAD_HEAD + b"Cookie: ", b"a", 431, "32 KiB"),
    "headers": (UPLOAD_HEAD, b"a: b\r\n", 431, "128 fields"),
    "chunk extension": (CHUNKED_HEAD + b"1;", b"a", 431, "32 KiB"),
    "trailer value": (CHUNKED_HEAD + b"0\r\na: ", b"a", 431, "32 KiB"),
    "trailers": (CHUNKED_HEAD + b"0\r\n", b"a: b\r\n", 431, "128 fields"),
    "part header value": (LARGE_UPLOAD_HEAD + b"--x\r\na: ", b"a", 400, "header size"),
    "part headers": (LARGE_UPLOAD_HEAD + b"--x\r\n", b"a: b\r\n", 400, "header count"),
    "fields": (LARGE_UPLOAD_HEAD, LARGE_FIELD, 400, "1 MiB"),
}


@pytest.mark.parametrize("name", ENDLESS_REQUESTS)
def test_endless_request_is_rejected_while_it_is_sent(connect, name):
    prefix, repeated_data, expected_status, expected_message = ENDLESS_REQUESTS[name]
    connection = connect(prefix)
    block = repeated_data * (65_536 // len(repeated_data))
    with contextlib.suppress(ConnectionError):
        for _ in range(MAX_FLOOD_BYTES // len(block)):
            if is_readable(connection):
                break
            connection.sendall(block)
    status, body = read_response(connection)
    assert status == expected_status
    assert expected_message in body["error"]["message"]


def test_idle_connections_leave_descriptors_for_other_clients(server, connect, clip):
    descriptor_limit = 128
    spooled_upload = encode_upload(encode_wav(make_silence(40)).getvalue())
    with (
        limit_frontend_resource(server, psutil.RLIMIT_NOFILE, descriptor_limit),
        RealtimeClient(server) as client,
    ):
        client.configure()
        for index in range(2 * descriptor_limit):
            connect(UPLOAD_HEAD if index % 2 else b"")
        assert read_response(connect(spooled_upload))[0] == 200
        assert client.transcribe_turn(clip.samples)["transcript"] == clip.text


def test_trickling_upload_loses_its_slot_and_slow_upload_keeps_it(server, connect, clip):
    request = encode_upload(encode_wav(clip.samples).getvalue() + bytes(1 << 20))
    pieces = (request[start : start + 4096] for start in range(0, len(request), 4096))
    slow_upload = connect(next(pieces))
    trickles = [connect(LARGE_UPLOAD_HEAD + FILE_PART_HEAD) for _ in range(MAX_FILES - 1)]
    wait_until(lambda: server.get_metric("keel_files_active") == MAX_FILES)

    def advance_uploads_and_post():
        slow_upload.sendall(next(pieces))
        for connection in trickles:
            connection.sendall(b"a")
        return server.post(clip.path.read_bytes()).json().get("text")

    assert wait_until(advance_uploads_and_post, interval=0.2) == clip.text
    [preempted] = filter(is_readable, trickles)
    status, body = read_response(preempted)
    assert status == 429
    assert "below 500 bytes per second" in body["error"]["message"]
    slow_upload.sendall(b"".join(pieces))
    assert read_response(slow_upload)[0] == 200


def test_failed_write_to_temporary_directory_gets_507_with_cause(server, clip):
    content = encode_wav(make_silence(100)).getvalue()
    with limit_frontend_resource(server, psutil.RLIMIT_FSIZE, len(content) // 2):
        response = server.post(content)
        assert server.post(clip.path.read_bytes()).json()["text"] == clip.text
    cause = os.strerror(errno.EFBIG)
    assert response.status_code == 507
    assert f"temporary directory: {cause}" in response.text
    assert cause in server.log
    assert server.post(content).status_code == 200


def test_foreign_host_without_origin_gets_403_for_http_and_websocket(server, connect):
    def open_websocket(host):
        return connect_websocket(f"ws://{host}/v1/realtime", sock=connect())

    for host, expected_status in {"rebound.example": 403, "keel:8000": 200}.items():
        assert server.http.get("/metrics", headers={"Host": host}).status_code == expected_status
    with pytest.raises(InvalidStatus, match="403"), open_websocket("rebound.example"):
        pass
    with open_websocket("keel:8000") as websocket:
        assert "session.created" in websocket.recv(60)


def test_haproxy_health_check_without_host_header_gets_200(connect):
    assert read_response(connect(b"GET /health HTTP/1.0\r\n\r\n"))[0] == 200
