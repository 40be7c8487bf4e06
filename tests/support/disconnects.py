"""The ways in which a client can disconnect. Each takes a RealtimeClient that has sent audio."""

import contextlib
import ctypes
import socket
import struct

from websockets.exceptions import InvalidStatus

from tests.support.clients import RealtimeClient
from tests.support.server import wait_until

SO_ATTACH_FILTER = 26
BPF_RET = 6


def connect_with_retry(server, query=""):
    """Return a connected RealtimeClient, retrying while the server rejects the handshake."""

    def try_connect():
        with contextlib.suppress(InvalidStatus):
            return RealtimeClient(server, query, close_timeout=0.2).__enter__()

    return wait_until(try_connect, interval=0.002)


def close_normally(client):
    client.socket.close()


def commit_and_close(client):
    client.send("commit")
    client.socket.close()


def send_tcp_reset(client):
    tcp_socket = client.socket.socket
    tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    tcp_socket.shutdown(socket.SHUT_RD)
    tcp_socket.close()


def send_invalid_frame(client):
    client.socket.socket.sendall(b"\xff\xff" + bytes(12))
    assert client.wait_for_event("error")["error"]["code"] == "invalid_frame"
    client.socket.close()


def wait_for_idle_timeout(client):
    assert client.wait_for_event("error")["error"]["code"] == "session_expired"
    client.socket.close()


def drop_incoming_packets(client):
    """Simulate a half-open connection with a BPF filter on the client's socket (Linux only)."""
    return_zero = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RET, 0, 0, 0))
    filter_program = struct.pack("HP", 1, ctypes.addressof(return_zero))
    client.socket.socket.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, filter_program)


IMMEDIATE_DISCONNECTS = [close_normally, commit_and_close, send_tcp_reset, send_invalid_frame]
# The server detects these only after stream_idle_seconds.
TIMEOUT_DISCONNECTS = [wait_for_idle_timeout, drop_incoming_packets]
