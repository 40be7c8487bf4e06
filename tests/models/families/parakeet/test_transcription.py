"""The real Parakeet with default settings on a CPU. The tests share one load of the model."""

import pytest
import torch

from cuda_cache.device import Device
from models.layers.int8 import is_int8_supported
from models.types import SAMPLE_RATE
from tests.support.data import load_test_clips, make_silence, normalize_words
from tests.support.model_harness import ModelHarness

# The model mishears some synthetic words. It transcribes this clip exactly, in int8 and in fp32.
CLIP = load_test_clips()[5]
DIGITS_CLIP = load_test_clips()[6]  # starts with "nine one"


@pytest.fixture(scope="module")
def harness():
    harness = ModelHarness("nvidia/parakeet-tdt-0.6b-v3", Device())
    yield harness
    harness.loaded.close()


@pytest.fixture(scope="module")
def transcript(harness):
    return harness.transcribe_files([CLIP.samples], word_timestamps=True)[0]


def test_auto_precision_selects_int8_where_it_is_supported(harness):
    assert (torch.int8 in harness.model.context.memory.weight_dtypes) == is_int8_supported()


def test_file_has_the_expected_words(transcript):
    assert normalize_words(transcript.text) == normalize_words(CLIP.text)


def test_word_times_are_near_those_of_the_manifest(transcript):
    for word, (_, start, end) in zip(transcript.words, CLIP.entry["words"], strict=True):
        assert word.start == pytest.approx(start, abs=0.3)
        # A word ends with its last token's duration, which is before the end of its sound.
        assert start + 0.1 < word.end < end + 0.1


def test_digits_are_kept_although_they_are_added_tokens(harness):
    [transcript] = harness.transcribe_files([DIGITS_CLIP.samples])
    assert normalize_words(transcript.text)[:2] == ["9", "1"]


def test_live_turn_has_the_same_words_as_the_file(harness, transcript):
    [listener] = harness.transcribe_live([CLIP.samples], [SAMPLE_RATE // 2])
    assert normalize_words(listener.final.text) == normalize_words(transcript.text)
    assert "".join(listener.deltas) == listener.final.text


def test_lone_words_are_recognized(harness):
    words = CLIP.entry["words"][:3]
    recordings = [
        CLIP.samples[int(start * SAMPLE_RATE) : int(end * SAMPLE_RATE)] for _, start, end in words
    ]
    transcripts = harness.transcribe_files(recordings, word_timestamps=True)
    assert [normalize_words(t.text) for t in transcripts] == [[text] for text, _, _ in words]
    for transcript, samples in zip(transcripts, recordings):
        [word] = transcript.words
        assert 0 <= word.start < min(word.end, 0.2)  # the silence padding does not shift times
        assert word.end <= len(samples) / SAMPLE_RATE


def test_silence_gives_no_text(harness):
    assert harness.transcribe_files([make_silence(2)])[0].text == ""
