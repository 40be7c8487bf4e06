"""Language changes, candidate languages and a fine-tune's language, with whisper-tiny."""

from types import SimpleNamespace

import numpy as np
import pytest

from models.families.whisper.model import get_default_languages
from models.loading.checkpoint import CheckpointError
from tests.support.data import load_speech_clip, load_speech_clips, load_test_clips, make_silence


def test_language_change_within_window_is_transcribed_in_both_languages(harness):
    spanish, english = load_speech_clips("es")[0], load_speech_clip("251-137823-0003")
    samples = np.concatenate([spanish.samples, make_silence(0.5), english.samples])
    [final] = harness.transcribe_files([samples])
    assert final.languages == ("es", "en")
    assert "compañeros" in final.text
    assert "engineer" in final.text


def test_candidate_languages_override_default_language_and_restrict_detection(harness, monkeypatch):
    monkeypatch.setattr(harness.model, "_default_languages", ["de"])
    recordings = [load_test_clips()[0].samples]
    [default] = harness.transcribe_files(recordings)
    [forced] = harness.transcribe_files(recordings, language="en")
    [restricted] = harness.transcribe_files(recordings, candidate_languages=("fi", "nl"))
    assert (default.language, forced.language) == ("de", "en")
    assert restricted.language in ("fi", "nl")


def make_checkpoint(language):
    return SimpleNamespace(generation_config=SimpleNamespace(language=language))


@pytest.mark.parametrize(
    ("language", "expected"),
    [(None, []), ("fr", ["fr"]), ("French", ["fr"]), ("<|fr|>", ["fr"]), (["hi", "hindi"], ["hi"])],
)
def test_generation_config_language_is_resolved_in_each_form(harness, language, expected):
    assert get_default_languages(make_checkpoint(language), harness.model.info) == expected


def test_unknown_generation_config_language_is_rejected(harness):
    with pytest.raises(CheckpointError, match=r"generation_config\.json.*`klingon`"):
        get_default_languages(make_checkpoint("klingon"), harness.model.info)
