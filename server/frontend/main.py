"""The entry point of a front-end process, in which uvicorn serves the application."""

import asyncio
import contextlib
import socket
import tempfile
import time

import uvicorn
import uvloop
from fastapi import FastAPI

from server.frontend.app import create_app
from server.frontend.half_open import abort_half_open_connections
from server.frontend.health import send_heartbeats
from server.frontend.http_protocol import HttpProtocol
from server.ipc.engine_pool import EnginePool
from server.ipc.shared_state import SharedState
from server.process import DRAIN_TIMEOUT_SECONDS, freeze_gc
from server.protocols.websocket_fast_path import WebSocketFastPath
from server.protocols.websocket_session import MAX_FRAME_BYTES
from server.settings import Settings
from server.transcription.spool import SpoolQuota

DRAIN_POLL_INTERVAL_SECONDS = 0.05


class DrainingServer(uvicorn.Server):
    """Lets open requests finish before shutdown. uvicorn would close websockets immediately."""

    def __init__(self, config: uvicorn.Config, engine_pool: EnginePool) -> None:
        super().__init__(config)
        self._engine_pool = engine_pool

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine_pool.draining.set()
        deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
        while self.server_state.tasks and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(DRAIN_POLL_INTERVAL_SECONDS)
        await super().shutdown(sockets)


def main(
    settings: Settings, shared_state: SharedState, frontend_index: int, listener: socket.socket
) -> None:
    """Serve connections from the listening socket `listener` until SIGTERM."""
    # tempfile caches its choice. If it chose at the first upload, and TMPDIR were full by then, it
    # would spool every later upload to another directory, such as the working directory.
    with contextlib.suppress(FileNotFoundError):
        tempfile.gettempdir()
    uvloop.run(_run_frontend(settings, shared_state, frontend_index, listener))


async def _run_frontend(
    settings: Settings, shared_state: SharedState, frontend_index: int, listener: socket.socket
) -> None:
    engine_pool = EnginePool(shared_state, frontend_index)
    app = create_app(settings, shared_state, engine_pool)
    app.state.spool_quota = SpoolQuota(
        lambda: sum(state.pid.value > 0 for state in shared_state.frontends)
    )
    config = _build_uvicorn_config(app)
    async with asyncio.TaskGroup() as task_group:
        tasks = [task_group.create_task(client.run()) for client in engine_pool.clients]
        await engine_pool.wait_for_handshakes()
        freeze_gc()
        server = DrainingServer(config, engine_pool)
        tasks += [
            task_group.create_task(send_heartbeats(shared_state.frontends[frontend_index])),
            task_group.create_task(abort_half_open_connections(server.server_state.connections)),
        ]
        await server.serve([listener])
        for task in tasks:
            task.cancel()


def _build_uvicorn_config(app: FastAPI) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=HttpProtocol,
        ws=WebSocketFastPath,
        ws_per_message_deflate=False,  # compression would double the CPU cost of a message
        ws_max_size=MAX_FRAME_BYTES,
        ws_ping_timeout=None,  # a client that reads late, or has a full spool, cannot answer
        timeout_keep_alive=130,  # longer than LiveKit keeps an idle connection
        timeout_graceful_shutdown=1,
        backlog=4096,
        lifespan="off",
        log_config=None,
        access_log=False,
    )
