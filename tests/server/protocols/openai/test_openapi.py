"""Validates the responses of a running server against its own `/openapi.json`."""

import json

import pytest
from jsonschema import Draft202012Validator, ValidationError

from server.frontend import health, metrics
from server.ipc.errors import InternalEngineError
from server.protocols.openai import model_routes, realtime, transcriptions
from server.protocols.openai.event_serializer import EventSerializer
from server.protocols.openai.session_config import INCLUDE_LOGPROBS, INCLUDE_WORDS
from server.transcription.live_events import TurnFailed
from tests.support.clients import PCM_16K, RealtimeClient, encode_wav
from tests.support.data import concatenate_clips, load_test_clips, make_silence

UPLOAD_PATHS = [route.path for route in transcriptions.router.routes]
SSE_PREFIX = "data: "


class OpenApiValidator:
    def __init__(self, document):
        self.paths, self.components = document["paths"], document["components"]
        self.schemas = self.components["schemas"]
        for schema in self.schemas.values():  # an undocumented field is a failure too
            schema["additionalProperties"] = False

    def validate_value(self, value, schema):
        Draft202012Validator(schema | {"components": self.components}).validate(value)

    def validate_response(self, response, expected_status, path=None):
        """Validate the status and body of `response`, and return its media type."""
        assert response.status_code == expected_status, response.text
        operation = self.paths[path or response.url.path][response.request.method.lower()]
        media_type = response.headers["content-type"].partition(";")[0]
        schema = operation["responses"][str(expected_status)]["content"][media_type]["schema"]
        if media_type == "text/event-stream":
            lines = [line for line in response.text.splitlines() if line.startswith(SSE_PREFIX)]
            *events, terminator = [line.removeprefix(SSE_PREFIX) for line in lines]
            assert terminator == "[DONE]"
            values = map(json.loads, events)
        else:
            values = [response.json() if media_type == "application/json" else response.text]
        for value in values:
            self.validate_value(value, schema)
        return media_type


@pytest.fixture(scope="module")
def validator(shared_server):
    return OpenApiValidator(shared_server.http.get("/openapi.json").json())


@pytest.fixture(scope="module")
def clip():
    return load_test_clips()[3]


def test_document_describes_every_route_and_form_field(validator):
    modules = (health, metrics, model_routes, realtime, transcriptions)
    route_paths = {route.path_format for module in modules for route in module.router.routes}
    assert route_paths == set(validator.paths)
    form_fields = validator.schemas["TranscriptionForm"]["properties"].values()
    assert all(field["description"] for field in form_fields)
    for schema in validator.schemas.values():
        Draft202012Validator.check_schema(schema)


@pytest.mark.parametrize("body", [{}, {"status": "fine"}, {"status": "ok", "extra": 1}])
def test_validator_rejects_body_that_differs_from_schema(validator, body):
    with pytest.raises(ValidationError):
        validator.validate_value(body, {"$ref": "#/components/schemas/HealthResponse"})


def test_status_responses_match_schema(server, validator):
    for path in ("/health", "/metrics", "/v1/models"):
        validator.validate_response(server.http.get(path), 200)
    for name, expected_status in (("whisper-1", 200), ("unknown", 404)):
        response = server.http.get(f"/v1/models/{name}")
        validator.validate_response(response, expected_status, "/v1/models/{name}")


@pytest.mark.parametrize("path", UPLOAD_PATHS)
def test_error_responses_match_schema(server, validator, path):
    def post_invalid_audio(headers=None, **fields):
        return server.http.post(path, files={"file": b"not audio"}, data=fields, headers=headers)

    validator.validate_response(post_invalid_audio(), 400)
    validator.validate_response(post_invalid_audio(response_format="xml"), 400)
    validator.validate_response(post_invalid_audio({"Origin": "https://app.example"}), 403)
    validator.validate_response(post_invalid_audio(model="unknown"), 404)


@pytest.mark.parametrize("path", UPLOAD_PATHS)
def test_every_response_format_matches_schema(server, validator, clip, path):
    def post_samples(samples, fields):
        return server.http.post(path, files={"file": encode_wav(samples)}, data=fields)

    form_schema = validator.schemas["TranscriptionForm"]
    options = {"include[]": ["logprobs"], "timestamp_granularities[]": ["word"], "language": "en"}
    format_names = form_schema["properties"]["response_format"]["enum"]
    media_types = set()
    for variant in [*({"response_format": name} for name in format_names), {"stream": True}]:
        validator.validate_value({"file": ""} | options | variant, form_schema)
        response = post_samples(clip.samples, options | variant)
        assert "uniform" in response.text.lower()  # so the lists of words and segments have items
        media_types.add(validator.validate_response(response, 200))
        validator.validate_response(post_samples(make_silence(1), variant), 200)
    assert media_types == set(validator.paths[path]["post"]["responses"]["200"]["content"])


def test_every_realtime_event_matches_schema(server, validator, clip):
    operation = validator.paths["/v1/realtime"]["get"]
    transcription = {"model": "nemotron-en", "keywords": ["radio"]}
    pcm_session = {
        "audio": {"input": {"format": PCM_16K, "transcription": transcription}},
        "include": [INCLUDE_WORDS, INCLUDE_LOGPROBS],
    }
    g711_session = {"audio": {"input": {"format": {"type": "audio/pcmu"}, "turn_detection": None}}}

    def send_validated_event(event_type, **fields):
        validator.validate_value({"type": event_type, **fields}, operation["x-client-events"])
        client.send(event_type, **fields)

    with RealtimeClient(server) as client:
        send_validated_event("session.update", session=pcm_session)
        client.send_audio(concatenate_clips([clip])[0])
        assert {"words", "logprobs"} <= client.wait_for_event("completed").keys()
        send_validated_event("input_audio_buffer.clear")
        send_validated_event("input_audio_buffer.append", audio="AAAA")
        send_validated_event("input_audio_buffer.commit", event_id="too-short")
        client.wait_for_event("error")
        send_validated_event("session.update", session=g711_session)
        client.wait_for_event("updated")
        send_validated_event("transcription_session.update", session={})
        client.wait_for_event("updated")
    # No request can make a turn fail on this server.
    serializer = EventSerializer(lambda payload: client.events.append(json.loads(payload)))
    serializer.send_live_event(TurnFailed(turn_index=0, error=InternalEngineError("reason")))

    for event in client.events:
        validator.validate_value(event, operation["x-server-events"])
    event_types = {event["type"] for event in client.events}
    assert len(event_types) == len(operation["x-server-events"]["oneOf"])
