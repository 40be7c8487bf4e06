"""Admission while engines fail, with engine clients that have no socket."""

import asyncio
from pathlib import Path

import pytest

from server.ipc import messages
from server.ipc.engine_pool import EnginePool
from server.ipc.errors import CapacityExceededError, EngineUnavailableError
from server.ipc.shared_state import SharedState

REPLY_FACTORIES = {
    "free": messages.Opened,
    "stalled": messages.Opened,
    "full": lambda channel_id: messages.Rejected(channel_id, limit=2),
    "exiting": lambda channel_id: messages.ChannelError(channel_id, "exited", is_retryable=True),
}


def connect_fake_engine(client, make_reply):
    def reply_to_open(message):
        if isinstance(message, messages.OpenLive):
            client._channels[message.channel_id].handle_reply(make_reply(message.channel_id))

    client.send = reply_to_open
    client.ready.set()


async def admit_stream(conditions):
    """Return the index of the engine that admits a stream, given the condition of each engine."""
    shared_state = SharedState(Path(), len(conditions))
    pool = EnginePool(shared_state, frontend_index=0)
    for client, state, condition in zip(pool.clients, shared_state.engines, conditions):
        state.is_stalled.value = condition == "stalled"
        if condition != "down":
            connect_fake_engine(client, REPLY_FACTORIES[condition])
    async with pool.admit_stream() as channel:
        return pool.clients.index(channel.client)


@pytest.mark.parametrize("condition", ["down", "stalled", "exiting", "full"])
def test_admission_skips_engine_that_cannot_serve(condition):
    assert asyncio.run(admit_stream([condition, "free"])) == 1
    assert asyncio.run(admit_stream(["free", condition])) == 0


@pytest.mark.parametrize(
    ("conditions", "expected_error"),
    [
        (["down", "stalled"], EngineUnavailableError),
        (["exiting", "exiting"], EngineUnavailableError),
        (["full", "down"], CapacityExceededError),
    ],
)
def test_admission_fails_if_no_engine_can_serve(conditions, expected_error):
    with pytest.raises(expected_error):
        asyncio.run(admit_stream(conditions))
