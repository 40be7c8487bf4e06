"""Reports liveness: to clients by `GET /health`, and to the supervisor by heartbeats."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Request
from msgspec import Struct

from server.ipc.shared_state import ProcessState
from server.protocols.json_response import JsonResponse

router = APIRouter()

HEALTH_PATH = "/health"
HEARTBEAT_INTERVAL_SECONDS = 1


class HealthResponse(Struct):
    status: Literal["ok"]


@router.get(HEALTH_PATH)
async def check_health(request: Request) -> JsonResponse:
    """Answer 200, or 503 while the server is draining or every engine is loading or stalled."""
    request.app.state.engine_pool.check_available()
    return JsonResponse(HealthResponse(status="ok"))


async def send_heartbeats(state: ProcessState) -> None:
    """Show the supervisor that the event loop runs, until cancelled."""
    state.mark_ready()
    while True:
        await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)
        state.send_heartbeat()
