"""The ASGI application."""

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from server.frontend import health, metrics, openapi
from server.frontend.access_middleware import AccessMiddleware
from server.ipc.engine_pool import EnginePool
from server.ipc.shared_state import SharedState
from server.protocols.openai import model_routes, realtime, transcriptions
from server.protocols.openai.errors import install_error_handlers
from server.protocols.openai.upload_admission import UploadAdmission
from server.settings import Settings
from server.web import routes as web_routes


def create_app(settings: Settings, shared_state: SharedState, engine_pool: EnginePool) -> FastAPI:
    """Return the application. Routes read the three arguments from `app.state`."""
    app = FastAPI(title="Keel", openapi_url=None)
    app.state.settings = settings
    app.state.shared_state = shared_state
    app.state.engine_pool = engine_pool
    app.state.upload_admission = UploadAdmission(engine_pool, settings.upload_idle_seconds)
    for module in (realtime, transcriptions, model_routes, health, metrics, openapi, web_routes):
        app.include_router(module.router)
    app.add_middleware(AccessMiddleware, settings=settings, static_paths=web_routes.STATIC_FILES)
    if settings.api_key:  # the key authorizes a request from any origin
        app.add_middleware(
            CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"]
        )
    install_error_handlers(app)
    return app
