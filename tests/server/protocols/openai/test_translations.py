"""`POST /v1/audio/translations`."""

import openai
import pytest

from tests.support.clients import encode_wav
from tests.support.data import load_speech_clips, make_silence, normalize_words

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK deprecates this route


def translate_file(server, file, model="whisper-1", **options):
    return server.openai.audio.translations.create(file=file, model=model, **options)


@pytest.mark.parametrize(
    ("language", "expected_words"), [("es", {"the", "fighters"}), ("fr", {"seemed", "caused"})]
)
def test_translation_returns_english_text_and_spoken_language(server, language, expected_words):
    [clip] = load_speech_clips(language)
    response = translate_file(server, clip.path)
    assert expected_words <= set(normalize_words(response.text))
    assert response.languages == [{"code": language}]
    untranslated_text = server.post(encode_wav(clip.samples)).json()["text"]
    assert expected_words.isdisjoint(normalize_words(untranslated_text))


def test_verbose_translation_reports_translate_task_and_english(server):
    [clip] = load_speech_clips("es")
    response = translate_file(server, clip.path, response_format="verbose_json")
    assert (response.task, response.language) == ("translate", "english")
    assert "fighters" in response.segments[0].text
    assert 0 <= response.segments[0].start < response.segments[-1].end <= response.duration


@pytest.mark.parametrize("model", ["nemotron-3.5", "qwen3-asr"])
def test_model_without_translation_gets_400_naming_whisper(server, model):
    with pytest.raises(openai.BadRequestError, match=f"{model} cannot translate.*Whisper") as error:
        translate_file(server, encode_wav(make_silence(1)), model)
    assert error.value.param == "model"
