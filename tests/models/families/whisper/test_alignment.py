"""Compares Whisper's word timestamps with those of transformers."""

import numpy as np
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from models.families.whisper.alignment import find_start_frames
from tests.models.families.whisper.helpers import EOS_TOKEN_ID, LONG_SPEECH_CLIP, get_token_ids
from tests.support.data import load_speech_clip


def test_word_timestamps_match_transformers(harness, generate_reference, monkeypatch):
    monkeypatch.setattr(harness.model.recognizer, "may_skip_speech", False)  # as in transformers
    samples = load_speech_clip(LONG_SPEECH_CLIP).samples
    [final] = harness.transcribe_files([samples], language="en", word_timestamps=True)
    reference = generate_reference(
        samples, language="en", return_token_timestamps=True, return_dict_in_generate=True
    )
    is_text = reference["sequences"][0] < EOS_TOKEN_ID
    token_end_times = reference["token_timestamps"][0][is_text].tolist()
    first_token_indices = np.cumsum([len(word.tokens) for word in final.words])[:-1]
    errors = [
        abs(word.start - token_end_times[index - 1])
        for word, index in zip(final.words[1:], first_token_indices)
    ]
    assert np.median(errors) <= 0.04
    [without_timestamps] = harness.transcribe_files([samples], language="en")
    assert get_token_ids(final) == get_token_ids(without_timestamps)


def test_find_start_frames_matches_transformers_dtw():
    for seed, shape in enumerate([(1, 5), (5, 1), (9, 4), (12, 60), (30, 200)]):
        scores = np.random.default_rng(seed).normal(size=shape)
        rows, frames = _dynamic_time_warping(-scores)
        expected = frames[np.diff(rows, prepend=-1) > 0]
        assert find_start_frames(scores).tolist() == expected.tolist()
