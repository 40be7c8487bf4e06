"""`SessionConfig.apply_update`, and the model names of the installed `openai` SDK."""

from functools import reduce
from typing import get_args

import pytest
from openai.types import AudioModel
from openai.types.realtime import AudioTranscription

from server.protocols.openai.errors import ApiError
from server.protocols.openai.session_config import SessionConfig
from server.transcription.live_session import AudioFormat
from tests.server.transcription.fake_engine_client import MODEL_NAME, make_model_info

SERVER_VAD = {"type": "server_vad"}


def make_update(**audio_input):
    return {"audio": {"input": audio_input}}


def make_model_update(model, **audio_input):
    return make_update(transcription={"model": model}, **audio_input)


def apply_updates(*updates):
    return reduce(SessionConfig.apply_update, updates, SessionConfig())


def resolve_updates(*updates):
    return apply_updates(*updates).resolve_live_config([make_model_info()])


def test_every_model_name_of_sdk_selects_default_model():
    realtime_types = get_args(AudioTranscription.model_fields["model"].annotation)
    names = {name for literal in (AudioModel, *realtime_types) for name in get_args(literal)}
    assert {"whisper-1", "gpt-live-transcribe"} < names
    assert {resolve_updates(make_model_update(name)).model.name for name in names} == {MODEL_NAME}


@pytest.mark.parametrize(
    ("format_name", "encoding", "sample_rate"),
    [
        ("pcm16", "audio/pcm", 24_000),
        ("g711_ulaw", "audio/pcmu", 8000),
        ("g711_alaw", "audio/pcma", 8000),
    ],
)
def test_beta_audio_format_replaces_current_format(format_name, encoding, sample_rate):
    config = resolve_updates(
        make_update(format={"rate": 16_000}), {"input_audio_format": format_name}
    )
    assert config.audio_format == AudioFormat(encoding=encoding, sample_rate=sample_rate)


@pytest.mark.parametrize("format_name", ["opus", {"type": "audio/pcm"}, 0])
def test_unknown_beta_audio_format_is_rejected_by_name(format_name):
    with pytest.raises(ApiError, match="g711_ulaw") as rejection:
        apply_updates({"input_audio_format": format_name})
    assert rejection.value.details.param == "input_audio_format"


@pytest.mark.parametrize("turn_detection", [None, {"silence_duration_ms": 200}])
def test_beta_fields_equal_their_current_form(turn_detection):
    transcription = {"language": "de", "prompt": "Keel"}
    beta_update = {"input_audio_transcription": transcription, "turn_detection": turn_detection}
    update = make_update(transcription=transcription, turn_detection=turn_detection)
    assert apply_updates(beta_update) == apply_updates(update) != SessionConfig()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"language": "de"}, {"languages": ["fr", "es"]}, {"languages": ["fr", "es"]}),
        ({"language": "de"}, {"languages": []}, {"languages": []}),
        ({"languages": ["fr"]}, {"language": "de"}, {"language": "de"}),
        ({"languages": ["fr"]}, {"language": ""}, {"language": ""}),
        ({"language": "de"}, {"languages": None, "prompt": "a"}, {"language": "de", "prompt": "a"}),
    ],
)
def test_later_language_field_replaces_the_other(first, second, expected):
    config = apply_updates(make_update(transcription=first), make_update(transcription=second))
    assert config.audio.input.transcription.model_dump(exclude_none=True) == expected


@pytest.mark.parametrize("model", ["gpt-live-transcribe", "gpt-realtime-whisper"])
def test_switch_to_model_without_vad_disables_vad_until_it_is_requested(model):
    updates_and_vad_states = [
        (make_model_update("gpt-transcribe", turn_detection=SERVER_VAD), True),
        (make_model_update(model), False),
        (make_model_update("gpt-transcribe"), False),
        (make_model_update(model, turn_detection=SERVER_VAD), True),
        (make_model_update(model), True),  # the same model is no switch
    ]
    config = SessionConfig()
    for update, has_vad in updates_and_vad_states:
        config = config.apply_update(update)
        assert (config.audio.input.turn_detection is not None) == has_vad, update
