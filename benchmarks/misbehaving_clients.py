"""The slow and flooding clients of the soak test.

They write prepared bytes to plain sockets and parse no frames, so they cost far less than the
server spends on them. Each reconnects after CONNECTION_SECONDS, and `counts` records what it did.
"""

import asyncio
import contextlib
import itertools
import json
import random
import string
from collections import Counter
from functools import partial
from urllib.parse import urlsplit

from websockets.frames import BINARY, PING, TEXT, Frame

from models.types import SAMPLE_BYTES, SAMPLE_RATE

CONNECTION_SECONDS = 20
MAX_FLOOD_BYTES = 64 << 20  # per connection
WRITE_BYTES = 1 << 16
LATE_READER_TURN_COUNT = 40
FINAL_TIMEOUT_SECONDS = 120
COMPLETED_EVENT_TYPE = b"input_audio_transcription.completed"
WEBSOCKET_REQUEST = (
    b"GET /v1/realtime HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def encode_frame(opcode, data):
    return Frame(opcode, data).serialize(mask=True)


def encode_event(event_type, **fields):
    return encode_frame(TEXT, json.dumps({"type": event_type, **fields}).encode())


def encode_update(**audio_input):
    return encode_event("session.update", session={"audio": {"input": audio_input}})


def make_keyword_update():
    keywords = ["".join(random.choices(string.ascii_lowercase, k=13)) for _ in range(1000)]
    return encode_update(transcription={"keywords": keywords})


def make_floods(pcm):
    """Return the frames that each flooding client repeats, by name."""
    one_second_frame = encode_frame(BINARY, pcm[: SAMPLE_RATE * SAMPLE_BYTES])
    return {
        "2_byte_frames": encode_frame(BINARY, b"\0\0"),
        "pings": encode_frame(PING, b""),
        "empty_commits": encode_event("input_audio_buffer.commit"),
        "invalid_events": encode_frame(TEXT, b"?"),
        "alternating_rates": b"".join(encode_update(format={"rate": r}) for r in (8000, 44100)),
        "keyword_lists": b"".join(make_keyword_update() + one_second_frame for _ in range(8)),
        "unpaced_audio": encode_frame(BINARY, pcm),
    }


class MisbehavingClients:
    """`pcm` is one utterance, as 16-bit samples at SAMPLE_RATE."""

    def __init__(self, url, pcm):
        self.counts = Counter()
        self._address = urlsplit(url)
        self._pcm = pcm

    async def run(self):
        """Run every client until cancelled."""
        floods = make_floods(self._pcm)
        clients = {f"flood_{name}": partial(self._flood, data) for name, data in floods.items()}
        clients["never_reads"] = partial(self._flood, floods["invalid_events"], is_reading=False)
        clients["reads_late"] = self._read_late
        clients["sends_slowly"] = self._send_slowly
        await asyncio.gather(*itertools.starmap(self._repeat_client, clients.items()))

    async def _repeat_client(self, name, run_client):
        while True:
            reader, writer = await asyncio.open_connection(
                self._address.hostname, self._address.port
            )
            try:
                writer.write(WEBSOCKET_REQUEST)
                if b" 101 " in await reader.readuntil(b"\r\n\r\n"):
                    self.counts[f"{name}_connections"] += 1
                    writer.write(encode_update(format={"rate": SAMPLE_RATE}, turn_detection=None))
                    await run_client(name, reader, writer)
            except (ConnectionError, asyncio.IncompleteReadError):
                self.counts[f"{name}_closed_by_server"] += 1
            finally:
                writer.transport.abort()
            await asyncio.sleep(0.5)

    async def _flood(self, frames, name, reader, writer, is_reading=True):
        data = frames * (1 + WRITE_BYTES // len(frames))

        async def write_frames():
            for _ in range(MAX_FLOOD_BYTES // len(data)):
                writer.write(data)
                self.counts[f"{name}_bytes"] += len(data)
                await writer.drain()
                await asyncio.sleep(0)  # `drain` only yields once the socket is full

        async def discard_replies():
            while is_reading and await reader.read(WRITE_BYTES):
                pass

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CONNECTION_SECONDS):
                await asyncio.gather(write_frames(), discard_replies())

    async def _read_late(self, name, reader, writer):
        writer.transport.pause_reading()
        turn = encode_frame(BINARY, self._pcm[: 2 * SAMPLE_RATE * SAMPLE_BYTES])
        writer.write((turn + encode_event("input_audio_buffer.commit")) * LATE_READER_TURN_COUNT)
        await asyncio.sleep(CONNECTION_SECONDS)
        writer.transport.resume_reading()
        replies = b""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FINAL_TIMEOUT_SECONDS):
                while replies.count(COMPLETED_EVENT_TYPE) < LATE_READER_TURN_COUNT and (
                    data := await reader.read(WRITE_BYTES)
                ):
                    replies += data
        self.counts[f"{name}_turns"] += LATE_READER_TURN_COUNT
        self.counts[f"{name}_finals"] += replies.count(COMPLETED_EVENT_TYPE)

    async def _send_slowly(self, name, reader, writer):
        """Send one byte of a frame each second."""
        for byte in encode_frame(BINARY, self._pcm)[:CONNECTION_SECONDS]:
            writer.write(bytes([byte]))
            self.counts[f"{name}_bytes"] += 1
            await asyncio.sleep(1)
