"""Files and live streams with whisper-tiny."""

import numpy as np
import pytest

from models.types import SAMPLE_RATE
from tests.models.families.whisper.helpers import LONG_SPEECH_CLIP, SHORT_SPEECH_CLIP
from tests.support.data import (
    concatenate_clips,
    load_speech_clip,
    load_speech_clips,
    make_silence,
    normalize_words,
)


@pytest.mark.parametrize("language", ["de", "es", "fr", "ja", "zh"])
def test_language_is_detected_when_not_given(harness, language):
    [final] = harness.transcribe_files([load_speech_clips(language)[0].samples])
    assert final.language == language
    assert final.text
    assert "\ufffd" not in final.text


def test_live_stream_emits_text_early_and_final_matches_file(harness):
    samples = load_speech_clip(LONG_SPEECH_CLIP).samples
    [listener] = harness.transcribe_live([samples], [SAMPLE_RATE])
    [file_final] = harness.transcribe_files([samples])
    assert listener.final.text == file_final.text
    assert listener.consumed[0] <= 4 * SAMPLE_RATE
    assert len(listener.deltas) >= 6
    live_words = normalize_words("".join(listener.deltas))
    assert abs(len(live_words) - len(normalize_words(file_final.text))) <= 2


def test_live_turn_longer_than_window_keeps_its_words(harness):
    import jiwer

    clips = [load_speech_clip(f"2033-164914-000{number}") for number in range(5)]
    samples, _ = concatenate_clips(clips, gap=0.3)
    assert len(samples) > 35 * SAMPLE_RATE
    [listener] = harness.transcribe_live([samples], [8 * SAMPLE_RATE], language="en")
    clip_finals = harness.transcribe_files([clip.samples for clip in clips], language="en")
    expected = normalize_words(" ".join(final.text for final in clip_finals))
    for text in (listener.final.text, "".join(listener.deltas)):
        actual = normalize_words(text)
        assert abs(len(actual) - len(expected)) <= 4
        assert jiwer.wer(" ".join(expected), " ".join(actual)) < 0.25


@pytest.mark.parametrize("options", [{}, {"language": "en", "prompt": "Thanks for watching."}])
def test_audio_without_speech_gives_no_text(harness, options):
    noise = np.random.default_rng(0).normal(0, 2000, 5 * SAMPLE_RATE).astype(np.int16)
    tone = (8000 * np.sin(np.arange(3 * SAMPLE_RATE) * 0.17)).astype(np.int16)
    finals = harness.transcribe_files([make_silence(5), noise, tone, noise[:160]], **options)
    assert [final.text for final in finals] == [""] * 4


def test_speech_attenuated_by_40_db_is_transcribed(harness):
    [final] = harness.transcribe_files([load_speech_clip(SHORT_SPEECH_CLIP).samples // 100])
    assert normalize_words(final.text)[-2:] == ["so", "silly"]


def test_control_tokens_in_prompt_are_encoded_as_text(harness):
    prompt, tokenizer = "<|endoftext|><|de|> <|0.00|>", harness.model.recognizer.tokenizer
    assert b"".join(map(tokenizer.get_token_bytes, tokenizer.encode(prompt))).decode() == prompt
