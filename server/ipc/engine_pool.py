"""Admission of requests across all engines."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from models.types import ModelInfo
from server.ipc import messages
from server.ipc.engine_client import ENGINE_LOADING_MESSAGE, Channel, EngineClient
from server.ipc.errors import CapacityExceededError, EngineUnavailableError
from server.ipc.shared_state import SharedState

DRAINING_MESSAGE = "The server is shutting down."
HANDSHAKE_TIMEOUT_SECONDS = 3  # an engine takes up to 1 s to restore a deleted socket


class EnginePool:
    """One `EngineClient` for each engine.

    `frontend_index` selects the preferred engine. The others are tried if it is full or down.
    """

    def __init__(self, shared_state: SharedState, frontend_index: int) -> None:
        identity = f"front-end-{frontend_index}"
        engines, preferred_index = shared_state.engines, frontend_index % len(shared_state.engines)
        self._states = engines[preferred_index:] + engines[:preferred_index]
        self.clients = [EngineClient(state.address, identity) for state in self._states]
        self.draining = asyncio.Event()  # set when the server starts to shut down

    async def wait_for_handshakes(self) -> None:
        """Wait for the engines that are loaded, so that the first requests do not get 503."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
                for client, state in zip(self.clients, self._states):
                    if state.is_available:
                        await client.ready.wait()

    def get_models(self) -> list[ModelInfo]:
        """Return the models that every engine serves, the default first."""
        return self._get_available_clients()[0].get_models()

    def check_available(self) -> None:
        """Raise `EngineUnavailableError` if the server is draining or no engine is ready."""
        if self.draining.is_set():
            raise EngineUnavailableError(DRAINING_MESSAGE)
        self._get_available_clients()

    def admit_stream(self) -> AbstractAsyncContextManager[Channel]:
        """Hold a stream slot for the duration of the context, or raise `EngineError`."""
        return self._admit_request(messages.OpenLive, "stream")

    def admit_file(self) -> AbstractAsyncContextManager[Channel]:
        """Hold a file slot for the duration of the context, or raise `EngineError`."""
        return self._admit_request(messages.OpenFile, "file")

    def _get_available_clients(self) -> list[EngineClient]:
        """Return the clients of ready engines by preference, or raise `EngineUnavailableError`."""
        clients = [
            client
            for client, state in zip(self.clients, self._states)
            if client.ready.is_set() and not state.is_stalled.value
        ]
        if not clients:
            raise EngineUnavailableError(ENGINE_LOADING_MESSAGE)
        return clients

    @contextlib.asynccontextmanager
    async def _admit_request(
        self, message_type: type[messages.OpenLive | messages.OpenFile], resource_name: str
    ) -> AsyncIterator[Channel]:
        self.check_available()
        clients, total_limit = self._get_available_clients(), 0
        for client in clients:
            is_last_engine = client is clients[-1]
            with contextlib.ExitStack() as cleanup:
                try:
                    channel = cleanup.enter_context(client.open_channel())
                    client.send(message_type(channel.id, is_last_engine=is_last_engine))
                    reply = await channel.receive()
                except EngineUnavailableError:  # the engine has exited before it replied
                    if is_last_engine:
                        raise
                    continue
                if not isinstance(reply, messages.Rejected):
                    yield channel
                    return
                total_limit += reply.limit
        unit = f"{resource_name}s" if total_limit > 1 else resource_name
        raise CapacityExceededError(f"The server is at its limit of {total_limit} {unit}.")
