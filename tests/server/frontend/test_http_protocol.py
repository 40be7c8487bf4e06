"""The limits of the HTTP protocol, through real sockets to an application without an engine."""

import contextlib
import http.client
import select
import socket
import threading

import pytest
import uvicorn
import uvloop

from server.frontend import http_protocol, idle_connections
from server.frontend.http_protocol import MAX_HEAD_BYTES, MAX_HEADER_COUNT, MAX_PIPELINED_REQUESTS
from server.frontend.main import _build_uvicorn_config
from tests.server.frontend.app_client import create_app_without_engine
from tests.support.server import wait_until

REQUEST_LINE = b"GET /health HTTP/1.1\r\n"
REQUEST = REQUEST_LINE + b"\r\n"
ROUTED_STATUS = 503  # the route finds no engine
SHORT_TIMEOUT_SECONDS = 0.2


@pytest.fixture(scope="module")
def uvicorn_server():
    server = uvicorn.Server(_build_uvicorn_config(create_app_without_engine()))
    listener = socket.create_server(("127.0.0.1", 0))
    thread = threading.Thread(target=uvloop.run, args=[server.serve([listener])])
    thread.start()
    wait_until(lambda: server.started)
    yield server
    server.should_exit = True
    thread.join()


@pytest.fixture
def connect(uvicorn_server):
    """Yield a function that opens a connection and sends its argument."""
    address = uvicorn_server.servers[0].sockets[0].getsockname()
    with contextlib.ExitStack() as cleanup:

        def connect(data):
            connection = cleanup.enter_context(socket.create_connection(address, timeout=60))
            connection.sendall(data)
            return connection

        yield connect
    wait_until(lambda: not uvicorn_server.server_state.connections)


def read_status(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    response.read()
    return response.status


def is_closed(connection):
    if not select.select([connection], [], [], 0)[0]:
        return False
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def trickle_until_closed(connection):
    def send_byte_or_detect_close():
        with contextlib.suppress(ConnectionError):
            connection.sendall(b"a")
        return is_closed(connection)

    wait_until(send_byte_or_detect_close)


@pytest.mark.parametrize(("extra_bytes", "expected_status"), [(0, ROUTED_STATUS), (1, 431)])
def test_head_size_limit_is_exact_for_each_request(connect, extra_bytes, expected_status):
    def make_head(byte_count):
        return (REQUEST_LINE + b"Cookie: ").ljust(byte_count - 4, b"a") + b"\r\n\r\n"

    connection = connect(make_head(MAX_HEAD_BYTES))
    assert read_status(connection) == ROUTED_STATUS
    connection.sendall(make_head(MAX_HEAD_BYTES + extra_bytes))
    assert read_status(connection) == expected_status


@pytest.mark.parametrize(("extra_count", "expected_status"), [(0, ROUTED_STATUS), (1, 431)])
def test_header_count_limit_is_exact(connect, extra_count, expected_status):
    headers = b"a: b\r\n" * (MAX_HEADER_COUNT + extra_count)
    assert read_status(connect(REQUEST_LINE + headers + b"\r\n")) == expected_status


def test_deep_pipeline_is_answered_up_to_limit_and_closed(connect):
    responses = connect(REQUEST * 100).makefile("rb").read()
    assert responses.count(b"HTTP/1.1 503") == 1 + MAX_PIPELINED_REQUESTS


@pytest.mark.parametrize("data", [b"", REQUEST_LINE + b"Host: loc"])
def test_silent_connection_is_closed_after_head_timeout(connect, monkeypatch, data):
    monkeypatch.setattr(http_protocol, "HEAD_TIMEOUT_SECONDS", SHORT_TIMEOUT_SECONDS)
    assert connect(data).recv(1) == b""


def test_head_timeout_spares_keep_alive_but_not_next_trickled_head(connect, monkeypatch):
    connection = connect(REQUEST)
    assert read_status(connection) == ROUTED_STATUS
    monkeypatch.setattr(http_protocol, "HEAD_TIMEOUT_SECONDS", SHORT_TIMEOUT_SECONDS)
    connection.sendall(REQUEST)
    assert read_status(connection) == ROUTED_STATUS
    assert connect(b"").recv(1) == b""  # a whole timeout has passed
    assert not is_closed(connection)
    connection.sendall(REQUEST_LINE + b"Cookie: ")
    trickle_until_closed(connection)


def test_trickled_body_of_answered_request_does_not_extend_keep_alive(
    connect, uvicorn_server, monkeypatch
):
    monkeypatch.setattr(uvicorn_server.config, "timeout_keep_alive", SHORT_TIMEOUT_SECONDS)
    connection = connect(REQUEST_LINE + b"Content-Length: 100000\r\n\r\n")
    assert read_status(connection) == ROUTED_STATUS
    trickle_until_closed(connection)


def test_idle_connections_over_limit_are_closed_oldest_first(connect, monkeypatch):
    monkeypatch.setattr(http_protocol, "HEAD_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(idle_connections, "MAX_IDLE_CONNECTIONS", 20)
    connections = [connect(b"") for _ in range(29)]
    assert read_status(connect(REQUEST)) == ROUTED_STATUS
    wait_until(lambda: is_closed(connections[9]))
    assert list(map(is_closed, connections)) == [True] * 10 + [False] * 19
