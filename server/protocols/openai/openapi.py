"""The OpenAPI paths and schemas of this protocol.

Schemas are generated from the classes that parse requests and encode responses. FastAPI's own
document would be empty, because the routes bypass its parsing and serialization.
"""

from typing import Any, get_args

import msgspec
from pydantic.json_schema import models_json_schema

from server.protocols.openai.client_events import (
    BetaSessionUpdateEvent,
    ClientEvent,
    SessionUpdateEvent,
)
from server.protocols.openai.errors import ErrorResponse
from server.protocols.openai.params import TranscriptionParams
from server.protocols.openai.response_models import (
    ModelListResponse,
    ModelResponse,
    TextDeltaEvent,
    TextDoneEvent,
    TranscriptionResponse,
    VerboseTranscriptionResponse,
)
from server.protocols.openai.server_events import ServerEvent
from server.protocols.openai.session_config import INCLUDE_LOGPROBS, INCLUDE_WORDS, SessionConfig
from server.protocols.openai.upload import LIST_FIELDS, TranscriptionForm

JsonObject = dict[str, Any]

REF_PREFIX = "#/components/schemas/"
STRING_SCHEMA = {"type": "string"}
FILE_RESPONSE_TYPES = (TranscriptionResponse, VerboseTranscriptionResponse)
SSE_EVENT_TYPES = (TextDeltaEvent, TextDoneEvent, ErrorResponse)
AUTHENTICATION_STATUSES = (401, 403)

REALTIME_DESCRIPTION = (
    "A websocket. Each text frame is one JSON event, and a binary frame is an append without "
    "base64. A browser sends the key as the subprotocols `realtime` and "
    "`openai-insecure-api-key.KEY`, where KEY may be percent-encoded. The socket closes with 1000 "
    "when idle, 1001 when the server stops, 1002, 1007 or 1009 after an invalid frame, and 1011 "
    "when audio was left untranscribed."
)
SESSION_DESCRIPTION = (
    f"A realtime session's settings. `include` takes `{INCLUDE_WORDS}` and `{INCLUDE_LOGPROBS}`. "
    "The beta fields `input_audio_format`, `input_audio_transcription` and `turn_detection` are "
    "applied to `audio.input`."
)
SSE_DESCRIPTION = "With `stream=true`, each as `data: JSON`. Success ends with `data: [DONE]`."
ERROR_DESCRIPTIONS = {
    400: "A bad field, a language or task that the model lacks, or audio that cannot be read",
    401: "The key is missing or wrong",
    403: "An unknown host name or a page from another origin, on a server without a key",
    404: "An unknown model",
    413: "The upload is too large",
    429: "The server is full. Has `Retry-After`",
    503: "The engine is loading, restarting, out of memory or stopping. Has `Retry-After`",
    507: "The upload cannot be written to the temporary directory",
}
FIELD_DESCRIPTIONS = {
    "file": "Anything that FFmpeg reads. The format comes from the bytes, not the name.",
    "model": "A name from `/v1/models`. With none, or one of OpenAI's, the first model that "
    "supports the language and the task serves the request.",
    "language": "`en`, `en-US` or `English`. With none or `auto`, the model detects it.",
    "languages": "One is the same as `language`. Several restrict detection to those.",
    "prompt": "Context for Whisper and Qwen3-ASR.",
    "keywords": "Names and terms to expect. Parakeet and Nemotron take 14,000 characters in all.",
    "hotwords": "More keywords, separated by commas.",
    "response_format": "All carry the same words.",
    "timestamp_granularities": "`word` adds `words` to `verbose_json`.",
    "include": "`logprobs` adds each token's log probability to `json` and to streamed events.",
    "channels": "`auto` transcribes the sides of a call separately, and mixes ordinary stereo.",
    "stream": "Answer with server-sent events.",
    "temperature": "Has no effect: decoding is greedy.",
}


def build_paths() -> JsonObject:
    """Return the OpenAPI path items of this protocol's routes."""
    list_operation = {
        "summary": "List the models",
        "responses": {"200": describe_json_response("The models", ModelListResponse)}
        | describe_error_responses(503),
    }
    get_operation = {
        "summary": "Look up a model",
        "parameters": [{"name": "name", "in": "path", "required": True, "schema": STRING_SCHEMA}],
        "responses": {"200": describe_json_response("The model", ModelResponse)}
        | describe_error_responses(404, 503),
    }
    return {
        "/v1/audio/transcriptions": {"post": _describe_upload("Transcribe a file")},
        "/v1/audio/translations": {
            "post": _describe_upload("Translate a file into English, with Whisper")
        },
        "/v1/realtime": {"get": _describe_realtime()},
        "/v1/models": {"get": list_operation},
        "/v1/models/{name}": {"get": get_operation},
    }


def build_schemas() -> JsonObject:
    """Return the component schemas that `build_paths` references, by class name."""
    schemas = _build_request_schemas() | build_struct_schemas(
        ModelListResponse,
        *FILE_RESPONSE_TYPES,
        *SSE_EVENT_TYPES,
        *get_args(ClientEvent),
        *get_args(ServerEvent),
    )
    # The field is declared as raw JSON, and validated as a `SessionConfig` in a second step.
    for event_type in (SessionUpdateEvent, BetaSessionUpdateEvent):
        schemas[event_type.__name__]["properties"]["session"] = _make_ref(SessionConfig)
    return schemas


def build_struct_schemas(*struct_types: type[msgspec.Struct]) -> JsonObject:
    """Return the schemas of `struct_types` and of the Structs nested in them, by class name."""
    # `schema_hook` receives the nested pydantic models, whose schemas pydantic generates.
    _, schemas = msgspec.json.schema_components(
        struct_types, schema_hook=_make_ref, ref_template=REF_PREFIX + "{name}"
    )
    return schemas


def describe_json_response(description: str, body_type: type) -> JsonObject:
    """Return an OpenAPI response whose JSON body is a `body_type`."""
    content = {"application/json": {"schema": _make_ref(body_type)}}
    return {"description": description, "content": content}


def describe_error_response(status: int) -> JsonObject:
    """Return the OpenAPI response for the HTTP error `status`."""
    return describe_json_response(ERROR_DESCRIPTIONS[status], ErrorResponse)


def describe_error_responses(*statuses: int) -> JsonObject:
    """Return the OpenAPI responses for `statuses` and AUTHENTICATION_STATUSES, by status."""
    all_statuses = sorted({*AUTHENTICATION_STATUSES, *statuses})
    return {str(status): describe_error_response(status) for status in all_statuses}


def _describe_upload(summary: str) -> JsonObject:
    schemas_by_media_type = {
        "application/json": _make_union(*FILE_RESPONSE_TYPES),
        "text/plain": STRING_SCHEMA | {"description": "For `text` and `srt`."},
        "text/vtt": STRING_SCHEMA | {"description": "For `vtt`."},
        "text/event-stream": _make_union(*SSE_EVENT_TYPES) | {"description": SSE_DESCRIPTION},
    }
    content = {name: {"schema": schema} for name, schema in schemas_by_media_type.items()}
    return {
        "summary": summary,
        "requestBody": {
            "required": True,
            "content": {"multipart/form-data": {"schema": _make_ref(TranscriptionForm)}},
        },
        "responses": {"200": {"description": "The text", "content": content}}
        | describe_error_responses(*ERROR_DESCRIPTIONS),
    }


def _describe_realtime() -> JsonObject:
    model_parameter = {
        "name": "model",
        "in": "query",
        "description": FIELD_DESCRIPTIONS["model"],
        "schema": STRING_SCHEMA,
    }
    return {
        "summary": "Transcribe live audio",
        "description": REALTIME_DESCRIPTION,
        "parameters": [model_parameter],
        "responses": {"101": {"description": "The session is open"}}
        | describe_error_responses(404, 429, 503),
        "x-client-events": _make_union(*get_args(ClientEvent)),
        "x-server-events": _make_union(*get_args(ServerEvent)),
    }


def _build_request_schemas() -> JsonObject:
    _, root_schema = models_json_schema(
        [(TranscriptionForm, "validation"), (SessionConfig, "validation")],
        ref_template=REF_PREFIX + "{model}",
    )
    schemas = root_schema["$defs"]
    schemas[SessionConfig.__name__]["description"] = SESSION_DESCRIPTION
    for name, field_schema in schemas[TranscriptionParams.__name__]["properties"].items():
        field_schema["description"] = FIELD_DESCRIPTIONS.get(name, "")
    form_fields = schemas[TranscriptionForm.__name__]["properties"]
    schemas[TranscriptionForm.__name__] = _build_multipart_schema(form_fields)
    return schemas


def _build_multipart_schema(model_fields: JsonObject) -> JsonObject:
    """Add `file` and `hotwords`, remove null from each type, and name list fields `name[]`."""
    file_schema = STRING_SCHEMA | {"format": "binary"}
    properties = {}
    for name, schema in {"file": file_schema, **model_fields, "hotwords": STRING_SCHEMA}.items():
        non_null_schema = schema["anyOf"][0] if "anyOf" in schema else schema
        form_name = f"{name}[]" if name in LIST_FIELDS else name
        properties[form_name] = non_null_schema | {"description": FIELD_DESCRIPTIONS.get(name, "")}
    return {"type": "object", "required": ["file"], "properties": properties}


def _make_ref(schema_type: type) -> JsonObject:
    return {"$ref": REF_PREFIX + schema_type.__name__}


def _make_union(*schema_types: type) -> JsonObject:
    return {"oneOf": [_make_ref(schema_type) for schema_type in schema_types]}
