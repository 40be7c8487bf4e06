"""Peers that are unreachable or do not read, on real sockets with shortened timeouts."""

import asyncio
import contextlib
import socket
import sys
from types import SimpleNamespace

import pytest
import uvloop

from server.frontend import half_open
from server.supervisor import listener
from tests.support.disconnects import drop_incoming_packets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's TCP options")

PAYLOAD = bytes(1 << 23)  # more than the socket buffers hold
TEST_TIMEOUT_SECONDS = 45  # below every default timeout


class Peer(asyncio.Protocol):
    """Both ends of a connection: the socket `client`, and the server's `transport`."""

    def __init__(self, client):
        self.client = client
        self.close_error = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        if not self.close_error.done():
            self.close_error.set_result(error)

    def become_unreachable(self):
        drop_incoming_packets(SimpleNamespace(socket=SimpleNamespace(socket=self.client)))


@contextlib.asynccontextmanager
async def connect_peers(peer_count):
    """Yield connections from the server's listener, and scan them as a front end does."""
    loop, peers = asyncio.get_running_loop(), []
    with listener.create_listener("127.0.0.1", 0, reuse_port=False) as listening_socket:
        for _ in range(peer_count):
            peers.append(Peer(socket.create_connection(listening_socket.getsockname())))
            await loop.connect_accepted_socket(lambda: peers[-1], listening_socket.accept()[0])
    scan_task = asyncio.create_task(half_open.abort_half_open_connections(peers))
    try:
        async with asyncio.timeout(TEST_TIMEOUT_SECONDS):
            yield peers
    finally:
        scan_task.cancel()
        for peer in peers:
            peer.transport.abort()
            peer.client.close()


def test_half_open_connections_are_aborted_while_live_peers_are_kept(monkeypatch):
    monkeypatch.setattr(half_open, "HALF_OPEN_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(half_open, "SCAN_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(listener, "KEEPALIVE_IDLE_SECONDS", 1)
    monkeypatch.setattr(listener, "KEEPALIVE_INTERVAL_SECONDS", 1)

    async def check_peers():
        async with connect_peers(5) as [slow_reader, idle_peer, *unreachable_peers]:
            with_zero_window, with_unacknowledged_data, _without_data = unreachable_peers
            slow_reader.transport.write(PAYLOAD)
            with_zero_window.transport.write(PAYLOAD)
            await asyncio.sleep(0.1)
            for peer in unreachable_peers:
                peer.become_unreachable()
            with_unacknowledged_data.transport.write(b"ping")
            await asyncio.gather(*(peer.close_error for peer in unreachable_peers))

            assert not idle_peer.close_error.done()
            with slow_reader.client.makefile("rb") as file:
                assert await asyncio.to_thread(file.read, len(PAYLOAD)) == PAYLOAD

    uvloop.run(check_peers())


def test_peer_that_never_reads_is_closed_by_user_timeout(monkeypatch):
    monkeypatch.setattr(listener, "TCP_USER_TIMEOUT_MS", 500)

    async def check_peer():
        async with connect_peers(1) as [peer]:
            peer.transport.write(PAYLOAD)
            assert isinstance(await peer.close_error, TimeoutError)

    uvloop.run(check_peer())


def test_listener_allows_peer_ten_minutes_without_reading():
    with listener.create_listener("127.0.0.1", 0, reuse_port=False) as listening_socket:
        assert listening_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 600_000
