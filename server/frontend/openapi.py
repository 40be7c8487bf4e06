"""`GET /openapi.json`: the operations of each protocol, with `/health` and `/metrics`."""

from functools import cache
from importlib.metadata import version

from fastapi import APIRouter

from server.frontend.health import HealthResponse
from server.protocols.json_response import JsonResponse
from server.protocols.openai import openapi as openai_openapi
from server.protocols.openai.openapi import JsonObject

router = APIRouter()

API_DESCRIPTION = (
    "Keel speaks OpenAI's transcription protocols. If the server has a key, every request below "
    "but `/health` needs `Authorization: Bearer KEY`."
)


@router.get("/openapi.json")
async def get_openapi_document() -> JsonResponse:
    """Serve the document that `/docs` renders."""
    return JsonResponse(build_openapi_document())


@cache
def build_openapi_document() -> JsonObject:
    """Return the OpenAPI 3.1 document of the server."""
    schemas = openai_openapi.build_schemas() | openai_openapi.build_struct_schemas(HealthResponse)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Keel", "version": version("keel-asr"), "description": API_DESCRIPTION},
        "servers": [{"url": "."}],  # relative to this document, so that a proxy may add a prefix
        "security": [{"key": []}, {}],
        "paths": openai_openapi.build_paths()
        | {"/health": {"get": _describe_health()}, "/metrics": {"get": _describe_metrics()}},
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe_health() -> JsonObject:
    return {
        "summary": "Ask whether the server can transcribe",
        "security": [],
        "responses": {
            "200": openai_openapi.describe_json_response("It can", HealthResponse),
            "503": openai_openapi.describe_error_response(503),
        },
    }


def _describe_metrics() -> JsonObject:
    content = {"text/plain": {"schema": openai_openapi.STRING_SCHEMA}}
    return {
        "summary": "Read load, lag and memory",
        "responses": {"200": {"description": "Prometheus's format", "content": content}}
        | openai_openapi.describe_error_responses(),
    }
