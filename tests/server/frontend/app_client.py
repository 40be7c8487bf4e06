"""An in-process client of the front end's application."""

from pathlib import Path

from starlette.testclient import TestClient

from server.frontend.app import create_app
from server.ipc.engine_pool import EnginePool
from server.ipc.shared_state import SharedState
from server.settings import Settings


def create_app_without_engine(**settings):
    """Return an application whose one engine never becomes ready."""
    shared_state = SharedState(Path(), 1)
    engine_pool = EnginePool(shared_state, frontend_index=0)
    return create_app(Settings(**settings), shared_state, engine_pool)


def create_app_client(**settings):
    """Return a client of `create_app_without_engine(**settings)`."""
    return TestClient(create_app_without_engine(**settings), base_url="http://localhost")
