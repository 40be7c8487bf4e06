"""Aborts connections whose peer is unreachable, and keeps those whose peer merely does not read.

TCP_USER_TIMEOUT cannot tell the two apart. A peer that does not read still acknowledges the
kernel's zero-window probes, which TCP_INFO shows.
"""

import asyncio
import socket
import struct
import sys
from collections.abc import Collection
from typing import Protocol

HALF_OPEN_TIMEOUT_SECONDS = 60
# Zero-window probes are up to 120 s apart, so a live peer can have one that is unanswered.
MIN_UNANSWERED_SEGMENTS = 2
SCAN_INTERVAL_SECONDS = 5
SCAN_BATCH_CONNECTIONS = 32  # between two yields to the event loop
# tcpi_retransmits, tcpi_probes, tcpi_last_data_recv and tcpi_last_ack_recv of `struct tcp_info`
_TCP_INFO_FIELDS = struct.Struct("=2xBB48xII")


class Connection(Protocol):
    transport: asyncio.Transport


async def abort_half_open_connections(connections: Collection[Connection]) -> None:
    """Scan `connections`, which may change meanwhile, until cancelled. It needs Linux."""
    while sys.platform == "linux":
        await asyncio.sleep(SCAN_INTERVAL_SECONDS)
        for index, connection in enumerate(list(connections)):
            if index % SCAN_BATCH_CONNECTIONS == 0:
                await asyncio.sleep(0)
            # A closing transport is included: it stays open until its buffer has been sent.
            if _is_half_open(connection.transport):
                connection.transport.abort()


def _is_half_open(transport: asyncio.Transport) -> bool:
    if (tcp_socket := transport.get_extra_info("socket")) is None:
        return False
    try:
        info = tcp_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_FIELDS.size)
    except (OSError, ValueError):  # the socket has been closed since the scan began
        return False
    retransmit_count, probe_count, ms_since_data, ms_since_ack = _TCP_INFO_FIELDS.unpack(info)
    return (
        max(retransmit_count, probe_count) >= MIN_UNANSWERED_SEGMENTS
        and min(ms_since_data, ms_since_ack) >= HALF_OPEN_TIMEOUT_SECONDS * 1000
    )
