"""Limits the connections that have no request in progress, in duration and in number."""

import asyncio
import resource
from collections import OrderedDict

MAX_IDLE_CONNECTIONS = 4096  # bounds the memory of incomplete headers
MIN_IDLE_CONNECTIONS = 16  # so that clients that connect together do not evict one another
RESERVED_DESCRIPTORS = 64  # for the event loop, logs and engine sockets
CONNECTION_DESCRIPTOR_SHARE = 0.75  # of the other descriptors; the rest are for spooled uploads


class IdleConnections:
    """The connections of one front end that are waiting for a complete request head."""

    def __init__(self) -> None:
        self._timers: OrderedDict[asyncio.BaseTransport, asyncio.TimerHandle] = OrderedDict()

    def add(self, transport: asyncio.BaseTransport, timeout_seconds: float) -> None:
        """Close `transport` after `timeout_seconds`, which replaces any earlier timeout."""
        self.discard(transport)
        loop = asyncio.get_running_loop()
        self._timers[transport] = loop.call_later(timeout_seconds, self._close, transport)

    def discard(self, transport: asyncio.BaseTransport) -> None:
        """Cancel the timeout of `transport`, if it has one."""
        if timer := self._timers.pop(transport, None):
            timer.cancel()

    def evict_oldest(self, connection_count: int) -> None:
        """Close the connections that have been idle longest, to keep descriptors for new clients.

        `connection_count` is the number of all open connections, including websockets.
        """
        descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        max_connections = (descriptor_limit - RESERVED_DESCRIPTORS) * CONNECTION_DESCRIPTOR_SHARE
        active_count = connection_count - len(self._timers)
        max_idle_count = min(max_connections - active_count, MAX_IDLE_CONNECTIONS)
        while len(self._timers) > max(max_idle_count, MIN_IDLE_CONNECTIONS):
            self._close(next(iter(self._timers)))

    def _close(self, transport: asyncio.BaseTransport) -> None:
        self.discard(transport)
        transport.close()
