"""The realtime route over real sockets, in this process and with a fake engine."""

import asyncio
import contextlib
import functools
import json
import socket
from types import SimpleNamespace

import pytest
import uvicorn
import uvloop
from fastapi import FastAPI
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed
from websockets.frames import BINARY, CONT, PING, TEXT, Frame

from models.types import SAMPLE_BYTES, SAMPLE_RATE, Transcript, Word
from server.ipc import messages
from server.protocols import websocket_fast_path
from server.protocols.openai import realtime
from server.protocols.websocket_fast_path import WebSocketFastPath
from server.transcription import live_session
from server.transcription.spool import SpoolQuota
from tests.server.transcription.fake_engine_client import FakeEngineClient, make_model_info
from tests.support.clients import PCM_16K, get_event_type
from tests.support.data import make_synthetic_audio

MAX_FRAME_BYTES = 1 << 20
MAX_SPOOL_BYTES = 1 << 20
TEST_TIMEOUT_SECONDS = 120
COMMIT_EVENT = json.dumps({"type": "input_audio_buffer.commit"})
ONE_SECOND_PCM = bytes(SAMPLE_BYTES * SAMPLE_RATE)


def encode_update(**audio_input):
    return json.dumps({"type": "session.update", "session": {"audio": {"input": audio_input}}})


def encode_frame(opcode, data, fin=True):
    return Frame(opcode, data.encode() if isinstance(data, str) else data, fin).serialize(mask=True)


async def wait_until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


class FakeEngine(FakeEngineClient):
    """Serves one session, and also stands in for the `EnginePool`. Tests send its replies."""

    def __init__(self):
        super().__init__()
        self.draining = asyncio.Event()
        self.granted_count = 0

    def get_models(self):
        return [make_model_info()]

    def admit_stream(self):
        return contextlib.nullcontext(self.channel)

    def send_reply(self, reply_type, *args):
        self.channel.handle_reply(reply_type(self.channel.id, *args))

    def grant_credits(self):
        while self.granted_count < len(self.get_requests(messages.CreditRequest)):
            self.granted_count += 1
            self.send_reply(messages.CreditGrant)

    def get_pcm(self):
        return b"".join(audio.pcm for audio in self.get_requests(messages.Audio))


@contextlib.asynccontextmanager
async def open_session():
    """Yield a configured `client`, the server's `connection` to it, the `engine` and `quota`."""
    app, engine, quota = FastAPI(), FakeEngine(), SpoolQuota(lambda: 1, MAX_SPOOL_BYTES)
    app.include_router(realtime.router)
    app.state.engine_pool, app.state.spool_quota = engine, quota
    app.state.settings = SimpleNamespace(stream_idle_seconds=600)
    config = uvicorn.Config(
        app, ws=WebSocketFastPath, ws_max_size=MAX_FRAME_BYTES, lifespan="off", log_config=None
    )
    config.load()
    state = uvicorn.server.ServerState()
    make_protocol = functools.partial(config.http_protocol_class, config, state, {})
    async with await asyncio.get_running_loop().create_server(make_protocol, "127.0.0.1") as server:
        url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1/realtime"
        client = await connect(url, proxy=None, compression=None, ping_interval=None)
        [connection] = state.connections
        server_socket = connection.transport.get_extra_info("socket")
        server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        try:
            await client.send(encode_update(format=PCM_16K, turn_detection=None))
            await receive_event(client, "updated")
            yield SimpleNamespace(client=client, connection=connection, engine=engine, quota=quota)
        finally:
            client.transport.abort()
            connection.transport.abort()
            await asyncio.gather(*state.tasks)
    assert quota.used_bytes == 0


async def receive_event(client, event_type):
    while get_event_type(event := json.loads(await client.recv())) != event_type:
        pass
    return event


async def receive_last_error(client):
    """Return the error that precedes the close frame, and the close code."""
    error = (await receive_event(client, "error"))["error"]
    with pytest.raises(ConnectionClosed) as closed:
        await client.recv()
    return error, closed.value.rcvd.code


@pytest.fixture(autouse=True)
def _check_log(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.exc_info]


def run_in_uvloop(test):
    @functools.wraps(test)
    def run_test(*args, **kwargs):
        uvloop.run(asyncio.wait_for(test(*args, **kwargs), TEST_TIMEOUT_SECONDS))

    return run_test


@run_in_uvloop
async def test_full_spool_stops_reading_and_loses_no_audio():
    pcm = make_synthetic_audio(SAMPLE_RATE).tobytes() * 200
    async with open_session() as session:
        for start in range(0, len(pcm), 100_001):
            session.client.transport.write(encode_frame(BINARY, pcm[start : start + 100_001]))
        pong = await session.client.ping()
        await wait_until(lambda: session.quota.used_bytes == MAX_SPOOL_BYTES)
        await wait_until(session.connection._is_blocked)
        assert not pong.done()
        while len(session.engine.get_pcm()) < len(pcm):
            session.engine.grant_credits()
            await asyncio.sleep(0.001)
        assert session.engine.get_pcm() == pcm
        await pong


@run_in_uvloop
async def test_client_that_reads_late_gets_every_final_transcript():
    transcript = Transcript(words=[Word("x" * 50_000, start=0, end=1, tokens=[])])
    async with open_session() as session:
        client, engine = session.client, session.engine
        client.transport.pause_reading()

        async def complete_turns():
            for turn_index in range(40):
                while len(engine.get_requests(messages.Commit)) <= turn_index:
                    engine.grant_credits()
                    await asyncio.sleep(0.001)
                engine.send_reply(messages.Completed, turn_index, transcript, 0, SAMPLE_RATE)

        engine_task = asyncio.create_task(complete_turns())
        for _ in range(40):
            await client.send(ONE_SECOND_PCM[:20_000])
            await client.send(COMMIT_EVENT)
        await wait_until(lambda: not session.connection.writable.is_set())
        await asyncio.sleep(0.1)
        assert not engine_task.done()
        client.transport.resume_reading()
        item_ids = [(await receive_event(client, "completed"))["item_id"] for _ in range(40)]
        assert [int(item_id.rpartition("_")[2]) for item_id in item_ids] == list(range(40))


@pytest.mark.parametrize(
    "frame",
    [encode_frame(PING, bytes(125)), encode_frame(TEXT, "?" * 125)],
    ids=["ping", "invalid"],
)
@run_in_uvloop
async def test_output_for_client_that_never_reads_is_bounded_until_socket_is_closed(
    frame, monkeypatch
):
    monkeypatch.setattr(websocket_fast_path, "MAX_BLOCKED_OUTPUT_BYTES", 100_000)
    monkeypatch.setattr(websocket_fast_path, "CLOSE_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(live_session, "SESSION_DRAIN_TIMEOUT_SECONDS", 0.01)
    async with open_session() as session:
        session.client.transport.pause_reading()
        session.client.transport.write(frame * 100_000)
        await wait_until(session.connection._is_blocked)
        await asyncio.sleep(0.1)
        assert session.connection.transport.get_write_buffer_size() < 200_000
        session.engine.draining.set()
        await wait_until(lambda: session.connection.disconnected)


# For each type of flood: a unit of frames, and a count that takes far longer than one time slice.
FLOODS = {
    "2-byte frames": (encode_frame(BINARY, b"ab"), 10_000),
    "pings": (encode_frame(PING, b""), 10_000),
    "empty fragments": (encode_frame(BINARY, b"", fin=False) + encode_frame(CONT, b""), 5000),
    "empty commits": (encode_frame(TEXT, COMMIT_EVENT), 2000),
    "invalid events": (encode_frame(TEXT, "?"), 2000),
    "alternating rates": (
        b"".join(encode_frame(TEXT, encode_update(format={"rate": r})) for r in (8000, 44100)),
        200,
    ),
}


@pytest.mark.parametrize("flood", FLOODS)
@run_in_uvloop
async def test_flood_is_spread_over_many_iterations_of_event_loop(flood, monkeypatch):
    frames, repeat_count = FLOODS[flood]
    frame_counts, handle_frame = [0], WebSocketFastPath._handle_frame  # for each iteration

    def count_frame(connection, frame):
        frame_counts[-1] += 1
        handle_frame(connection, frame)

    async with open_session() as session:
        monkeypatch.setattr(WebSocketFastPath, "_handle_frame", count_frame)
        session.client.transport.write(frames * repeat_count + encode_frame(TEXT, encode_update()))
        pong = await session.client.ping(b"last")
        reader = asyncio.create_task(receive_event(session.client, "never sent"))
        while not pong.done():
            await asyncio.sleep(0)
            if frame_counts[-1]:
                frame_counts.append(0)
        reader.cancel()
    assert sum(frame_counts) > repeat_count
    assert max(frame_counts) < sum(frame_counts) / 3


@run_in_uvloop
async def test_fragmented_messages_are_reassembled():
    async with open_session() as session:
        await session.client.send([b"abc", b"", b"def"])
        await session.client.send([COMMIT_EVENT[:9], COMMIT_EVENT[9:]])
        await wait_until(lambda: session.engine.get_requests(messages.Commit))
        assert session.engine.get_pcm() == b"abcdef"


@pytest.mark.parametrize(
    ("data", "expected_close_code"),
    [
        (encode_frame(BINARY, bytes(MAX_FRAME_BYTES + 1)), 1009),
        (encode_frame(TEXT, b"\xff"), 1007),
        (b"\xff\xff" + bytes(12), 1002),
    ],
    ids=["too large", "not UTF-8", "malformed"],
)
@run_in_uvloop
async def test_invalid_frame_reports_untranscribed_audio_before_close(data, expected_close_code):
    async with open_session() as session:
        session.client.transport.write(encode_frame(BINARY, ONE_SECOND_PCM) * 3 + data)
        error, close_code = await receive_last_error(session.client)
    assert (error["code"], close_code) == ("invalid_frame", expected_close_code)
    assert "3.00 s of received audio, starting at 0.00 s, were not" in error["message"]


@run_in_uvloop
async def test_drain_timeout_reports_untranscribed_audio_and_closes_with_1011(monkeypatch):
    monkeypatch.setattr(live_session, "SESSION_DRAIN_TIMEOUT_SECONDS", 0.01)
    async with open_session() as session:
        await session.client.send(ONE_SECOND_PCM * 30)
        await (await session.client.ping())
        session.engine.send_reply(messages.Progress, 4 * SAMPLE_RATE)
        session.engine.draining.set()
        error, close_code = await receive_last_error(session.client)
    assert (error["code"], close_code) == ("engine_unavailable", 1011)
    assert "26.00 s of received audio, starting at 4.00 s, were not" in error["message"]
