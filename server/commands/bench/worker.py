"""A worker process that runs a subset of a benchmark's clients on one event loop."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from multiprocessing.connection import Connection

import aiohttp
import uvloop

from server.commands.bench.clips import Clip
from server.commands.bench.config import BenchmarkConfig
from server.commands.bench.frames import encode_frames
from server.commands.bench.stats import BenchmarkStats
from server.commands.bench.stream_client import ConnectionLostError, StreamClient
from server.commands.bench.upload_client import UploadClient
from server.process import freeze_gc

MAX_CONCURRENT_HANDSHAKES = 32
HANDSHAKE_TIMEOUT_SECONDS = 60
HTTP_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=600)

Client = StreamClient | UploadClient


def main(
    config: BenchmarkConfig, clips: list[Clip], client_indices: range, parent: Connection
) -> None:
    """Connect the clients and notify `parent`, run from the start time it sends, and send stats."""
    parent.send(uvloop.run(_run_clients(config, clips, client_indices, parent)))


async def _run_clients(
    config: BenchmarkConfig, clips: list[Clip], client_indices: range, parent: Connection
) -> BenchmarkStats:
    stats = BenchmarkStats()
    clients = _create_clients(config, clips, client_indices, stats)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers=config.headers, timeout=HTTP_TIMEOUT
    ) as session:
        connected_clients = await _connect_clients(clients, session, stats)
        freeze_gc()
        parent.send(None)
        start_time = await asyncio.to_thread(parent.recv)
        await asyncio.sleep(start_time - time.monotonic())
        await asyncio.gather(
            *(_record_failure(client.run(start_time), stats) for client in connected_clients)
        )
    stats.elapsed_seconds = time.monotonic() - start_time
    stats.cpu_seconds = time.process_time()
    return stats


def _create_clients(
    config: BenchmarkConfig, clips: list[Clip], client_indices: range, stats: BenchmarkStats
) -> Sequence[Client]:
    """Create the clients. They share payloads that are encoded in advance, to save CPU time."""
    if config.is_live:
        clip_frames = [encode_frames(config, clip) for clip in clips]
        return [
            StreamClient(
                client_index=index, config=config, clips=clips, clip_frames=clip_frames, stats=stats
            )
            for index in client_indices
        ]
    file_contents = [clip.path.read_bytes() for clip in clips]
    return [
        UploadClient(
            client_index=index, config=config, clips=clips, file_contents=file_contents, stats=stats
        )
        for index in client_indices
    ]


async def _connect_clients(
    clients: Sequence[Client], session: aiohttp.ClientSession, stats: BenchmarkStats
) -> list[Client]:
    """Return the clients that connected. The others are counted in `stats.failures`."""
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_HANDSHAKES)

    async def connect_client(client: Client) -> str | None:
        async with semaphore:
            handshake = asyncio.wait_for(client.connect(session), HANDSHAKE_TIMEOUT_SECONDS)
            return await _record_failure(handshake, stats)

    failures = await asyncio.gather(*map(connect_client, clients))
    return [client for client, failure in zip(clients, failures) if failure is None]


async def _record_failure(operation: Awaitable[None], stats: BenchmarkStats) -> str | None:
    """Await `operation`. On a network or server error, count the reason and return it."""
    try:
        await operation
    except aiohttp.ClientResponseError as error:
        reason = f"HTTP {error.status}"
    except (ConnectionLostError, aiohttp.ClientError, OSError) as error:
        reason = str(error) or type(error).__name__
    else:
        return None
    stats.failures[reason] += 1
    return reason
