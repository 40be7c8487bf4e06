"""Selects the model of a request from its name, languages and task."""

import pytest

from models.types import ChineseScript, ModelInfo
from server.protocols.openai.params import TranscriptionParams
from server.protocols.openai.session_config import SessionConfig
from server.transcription.errors import LanguageNotSupportedError, TranslationNotSupportedError


def make_model_info(name, languages, can_translate=False):
    return ModelInfo(
        name=name,
        language_aliases={language: language for language in languages},
        language_names={},
        max_concurrent_file_chunks=1,
        chunk_ms=1000,
        can_translate=can_translate,
    )


MODELS = [
    make_model_info("first", ["de", "en"]),
    make_model_info("second", ["de", "en", "zh"], can_translate=True),
]


def resolve_request(models=MODELS, translate=False, **params):
    params = TranscriptionParams(**params)
    return params.resolve_request(models, word_timestamps=False, translate=translate)


@pytest.mark.parametrize(
    ("params", "expected_name", "expected_language"),
    [
        ({}, "first", None),
        ({"language": "auto"}, "first", None),
        ({"language": "de-DE"}, "first", "de"),
        ({"language": "Chinese", "model": "whisper-1"}, "second", "zh"),
        ({"languages": ["en", "de"]}, "first", None),
        ({"languages": ["en", "zh"]}, "second", None),
        ({"language": "de", "translate": True}, "second", "de"),
        ({"language": "de", "model": "second"}, "second", "de"),
    ],
)
def test_request_gets_first_model_with_its_language_and_task(
    params, expected_name, expected_language
):
    model, options = resolve_request(**params)
    assert (model.name, options.language) == (expected_name, expected_language)


@pytest.mark.parametrize(
    ("name", "expected"), [(None, True), ("whisper-1", True), ("first", False)]
)
def test_fallback_is_allowed_only_without_served_model_name(name, expected):
    _, options = resolve_request(model=name)
    assert options.allow_fallback_model is expected


@pytest.mark.parametrize(
    ("params", "expected_error", "expected_name"),
    [
        ({"model": "first", "language": "zh"}, LanguageNotSupportedError, "first"),
        ({"language": "ja"}, LanguageNotSupportedError, "second"),
        ({"model": "first", "translate": True}, TranslationNotSupportedError, "first"),
        ({"models": MODELS[:1] * 2, "translate": True}, TranslationNotSupportedError, "first"),
    ],
)
def test_unsupported_request_raises_error_for_closest_model(params, expected_error, expected_name):
    with pytest.raises(expected_error, match=f"^{expected_name} "):
        resolve_request(**params)


def test_session_update_selects_model_again():
    config = SessionConfig()
    for language, expected_name in [("zh", "second"), ("en", "first")]:
        config = config.apply_update(
            {"audio": {"input": {"transcription": {"language": language}}}}
        )
        assert config.resolve_live_config(MODELS).model.name == expected_name


@pytest.mark.parametrize(
    ("languages", "expected"),
    [
        (["en", "de-DE", "de"], (None, ("en", "de"), None)),
        (["en-US", "en"], ("en", (), None)),
        (["en", "de", "auto"], (None, (), None)),
        (["zh-TW"], ("zh", (), ChineseScript.TAIWAN)),
        (["zh-CN", "en"], (None, ("zh", "en"), ChineseScript.SIMPLIFIED)),
    ],
)
def test_languages_set_candidates_and_chinese_script(languages, expected):
    _, options = resolve_request(languages=languages)
    assert (options.language, options.candidate_languages, options.chinese_script) == expected
