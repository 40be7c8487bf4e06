"""`GET /v1/models` and `GET /v1/models/{name}`."""

from fastapi import APIRouter, Request

from models.types import ModelInfo
from server.protocols.json_response import JsonResponse
from server.protocols.openai.params import DEFAULT_MODEL_ALIASES
from server.protocols.openai.response_models import ModelListResponse, ModelResponse
from server.transcription.options import find_candidate_models

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> JsonResponse:
    """List the loaded models, the default first."""
    models = request.app.state.engine_pool.get_models()
    entries = [_build_model_response(request, model) for model in models]
    return JsonResponse(ModelListResponse(object="list", data=entries))


@router.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> JsonResponse:
    """Describe the model that `name` resolves to."""
    models = request.app.state.engine_pool.get_models()
    model = find_candidate_models(name, models, DEFAULT_MODEL_ALIASES)[0]
    return JsonResponse(_build_model_response(request, model))


def _build_model_response(request: Request, model: ModelInfo) -> ModelResponse:
    start_time = request.app.state.shared_state.start_time
    return ModelResponse(id=model.name, object="model", created=start_time, owned_by="keel")
