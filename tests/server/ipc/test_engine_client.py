"""`EngineClient` against a mock engine on a Unix socket."""

import asyncio
import contextlib
import tempfile

import msgspec
import pytest
import zmq
import zmq.asyncio

from server.ipc import messages
from server.ipc.engine_client import EngineClient
from server.ipc.errors import EngineUnavailableError, InternalEngineError

IDENTITY = "front-end-0"
TIMEOUT_SECONDS = 30


class MockEngine:
    def __init__(self, socket):
        self.socket = socket

    async def receive_batch(self):
        _, payload = await self.socket.recv_multipart()
        return msgspec.msgpack.decode(payload, type=list[messages.Request])

    async def send_batch(self, *replies):
        await self.socket.send_multipart([IDENTITY.encode(), msgspec.msgpack.encode(replies)])


@contextlib.asynccontextmanager
async def connect_client():
    """Yield a ready client and its mock engine."""
    with (
        tempfile.TemporaryDirectory() as directory,  # `tmp_path` can exceed a socket path's limit
        zmq.asyncio.Context() as context,
        context.socket(zmq.ROUTER) as socket,
    ):
        address = f"ipc://{directory}/engine"
        socket.linger = 0
        socket.bind(address)
        client, engine = EngineClient(address, IDENTITY), MockEngine(socket)
        async with asyncio.timeout(TIMEOUT_SECONDS), asyncio.TaskGroup() as task_group:
            client_task = task_group.create_task(client.run())
            assert await engine.receive_batch() == [messages.Handshake(0)]
            await engine.send_batch(messages.Ready(0, models=[], prefetch_limits={}))
            await client.ready.wait()
            yield client, engine
            client_task.cancel()


def test_unencodable_message_fails_only_its_own_channel(caplog):
    async def run_scenario():
        async with connect_client() as (client, engine):
            with client.open_channel() as healthy, client.open_channel() as failing:
                audio = messages.Audio(healthy.id, b"\1\0")
                client.send(audio)  # waits in the batch that the next message flushes
                client.send(messages.Commit(failing.id, request_id="lone surrogate \ud800"))
                with pytest.raises(InternalEngineError):
                    await failing.receive()
                assert await engine.receive_batch() == [audio]
                await engine.send_batch(messages.Cleared(healthy.id))
                assert await healthy.receive() == messages.Cleared(healthy.id)

    asyncio.run(run_scenario())
    assert "UnicodeEncodeError" in caplog.text


def test_reply_handler_that_always_raises_fails_only_its_own_channel(caplog):
    handled_types = []

    def raise_for_every_reply(reply):
        handled_types.append(type(reply))
        raise RuntimeError("broken handler")

    async def run_scenario():
        async with connect_client() as (client, engine):
            with client.open_channel() as healthy, client.open_channel() as failing:
                failing.set_reply_handler(raise_for_every_reply)
                await engine.send_batch(messages.Cleared(failing.id), messages.Cleared(healthy.id))
                assert await healthy.receive() == messages.Cleared(healthy.id)

    asyncio.run(run_scenario())
    assert handled_types == [messages.Cleared, messages.ChannelError]
    assert "RuntimeError: broken handler" in caplog.text


def test_reply_handler_receives_replies_queued_before_it_was_set():
    async def run_scenario():
        async with connect_client() as (client, engine):
            with client.open_channel() as channel:
                error = messages.ChannelError(channel.id)
                await engine.send_batch(messages.Opened(channel.id), error)
                assert await channel.receive() == messages.Opened(channel.id)
                replies = []
                channel.set_reply_handler(replies.append)
                assert replies == [error]

    asyncio.run(run_scenario())


def test_engine_disconnect_fails_open_channels_as_retryable():
    async def run_scenario():
        async with connect_client() as (client, engine):
            with client.open_channel() as channel:
                engine.socket.close()
                with pytest.raises(EngineUnavailableError, match="being restarted"):
                    await channel.receive()
            with pytest.raises(EngineUnavailableError, match="loading"):
                client.check_ready()

    asyncio.run(run_scenario())
