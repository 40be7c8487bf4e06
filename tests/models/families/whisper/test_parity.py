"""Compares Whisper with transformers, and its optimisations with the exact computation."""

from collections import Counter

import pytest
import torch
import transformers

from cuda_cache.cuda import CudaDevice
from cuda_cache.lease import Lease
from models.audio.gain import FULL_SCALE
from models.families.whisper import model
from models.types import SAMPLE_RATE, DecodeOptions
from server.commands.bench.wer import compute_wer
from tests.models.families.whisper.helpers import (
    EOS_TOKEN_ID,
    LONG_SPEECH_CLIP,
    SHORT_SPEECH_CLIP,
    get_token_ids,
)
from tests.support.checkpoints import make_random_whisper
from tests.support.data import (
    WHISPER_TINY,
    load_speech_clip,
    load_speech_clips,
    load_test_clips,
    make_synthetic_audio,
    normalize_words,
)
from tests.support.model_harness import ModelHarness, compute_relative_error, make_fp32_device


@pytest.mark.parametrize("prompt", ["", "Margaret Hale, Zau al-Makan."])
def test_batch_tokens_match_transformers(harness, generate_reference, prompt):
    clips = load_test_clips()
    recordings = [clips[index].samples for index in (1, 3, 8, 10)]
    harness.fill_pools_with_nan()
    finals = harness.transcribe_files(recordings, language="en", prompt=prompt)
    for samples, final in zip(recordings, finals):
        [sequence] = generate_reference(samples, prompt, language="en")
        assert final.words
        assert get_token_ids(final) == sequence[sequence < EOS_TOKEN_ID].tolist()
    assert harness.count_rows_in_use() == 0


@pytest.mark.parametrize(
    "make_draft",
    [
        pytest.param(lambda tokens: tokens, id="exact"),
        pytest.param(lambda tokens: tokens[:5], id="prefix"),
        pytest.param(lambda tokens: [*tokens[:9], 7, *tokens[10:]], id="wrong_token"),
        pytest.param(lambda tokens: tokens * 9, id="too_long"),
    ],
)
def test_draft_does_not_change_tokens(harness, make_draft):
    samples, recognizer = load_test_clips()[12].samples, harness.model.recognizer

    def recognize_tokens(draft):
        coroutine = recognizer.recognize_window(samples, DecodeOptions(language="en"), draft)
        return harness.run_coroutine(coroutine).tokens

    expected = recognize_tokens(())
    assert len(expected) > 10
    assert recognize_tokens(make_draft(expected)) == expected


def test_16_bit_words_match_fp32(device_type, harness):
    if device_type == "cpu":
        pytest.skip("the CPU computes in fp32")
    import jiwer

    names = [LONG_SPEECH_CLIP, SHORT_SPEECH_CLIP, "2033-164914-0001", "2033-164914-0003"]
    recordings = [load_speech_clip(name).samples for name in names]

    def transcribe_normalized(model_harness):
        finals = model_harness.transcribe_files(recordings)
        return [" ".join(normalize_words(final.text)) for final in finals]

    expected = transcribe_normalized(harness)
    actual = transcribe_normalized(ModelHarness(WHISPER_TINY, CudaDevice()))
    assert jiwer.wer(expected, actual) < 0.05


def test_grouped_padding_adds_under_one_point_of_wer():
    clips = load_speech_clips()[::4]

    def transcribe_clips(full_window):
        harness = ModelHarness(WHISPER_TINY, make_fp32_device("cpu"), full_window=full_window)
        return harness.transcribe_files([clip.samples for clip in clips], language="en")

    def measure_wer(finals):
        return compute_wer(Counter((clip.text, final.text) for clip, final in zip(clips, finals)))

    full, grouped = transcribe_clips(full_window=True), transcribe_clips(full_window=False)
    assert full != grouped
    full_wer, grouped_wer = measure_wer(full), measure_wer(grouped)
    print("WER with full and with grouped padding:", full_wer, grouped_wer)
    assert grouped_wer < full_wer + 0.01


@pytest.mark.parametrize(("is_validated", "expected_full_window"), [(False, True), (True, False)])
def test_padding_is_grouped_by_default_only_for_a_validated_checkpoint(
    monkeypatch, is_validated, expected_full_window
):
    def get_logprobs(**settings):
        harness = ModelHarness(WHISPER_TINY, make_fp32_device("cpu"), **settings)
        [final] = harness.transcribe_files([load_test_clips()[1].samples], language="en")
        return [token.logprob for word in final.words for token in word.tokens]

    if is_validated:
        tiny_fingerprint = "e7585b39e7ec3a4f"
        monkeypatch.setattr(model, "GROUPED_PADDING_VALIDATED_FINGERPRINTS", {tiny_fingerprint})
    default_logprobs = get_logprobs()
    assert default_logprobs == get_logprobs(full_window=expected_full_window)
    assert default_logprobs != get_logprobs(full_window=not expected_full_window)


def test_logits_match_transformers_at_large_v3_turbo_widths(device_type, tmp_path):
    reference = make_random_whisper(
        tmp_path,
        WHISPER_TINY,
        device_type,
        d_model=1280,
        num_mel_bins=128,
        encoder_layers=1 if device_type == "cpu" else 32,
        encoder_attention_heads=20,
        encoder_ffn_dim=5120,
        decoder_layers=4,
        decoder_attention_heads=20,
        decoder_ffn_dim=5120,
    )
    harness = ModelHarness(
        tmp_path, make_fp32_device(device_type), memory_limit="20GiB", full_window=True
    )
    samples, recognizer = make_synthetic_audio(100_000), harness.model.recognizer
    text_decoder = recognizer.adapter.text_decoder
    with Lease() as lease:
        prompt = harness.run_coroutine(
            recognizer.adapter.encode_audio(samples, DecodeOptions(language="en"), 224, lease)
        )
        tokens = [*prompt.tokens, *range(300, 340)]
        harness.run_coroutine(recognizer.decoder.prefill(prompt.kv_offset, tokens))
        hidden = text_decoder.kv_pool["hidden"][prompt.kv_offset :][: len(tokens)]

    extractor = transformers.WhisperFeatureExtractor(feature_size=128)
    features = extractor(samples / FULL_SCALE, sampling_rate=SAMPLE_RATE, return_tensors="pt")
    input_ids = torch.tensor([tokens], device=device_type)
    expected = reference(**features.to(device_type), decoder_input_ids=input_ids).logits[0]
    actual = text_decoder.compute_logits(hidden, None)[:, : expected.shape[1]]
    is_allowed = actual[0].isfinite()
    assert compute_relative_error(actual[:, is_allowed], expected[:, is_allowed]) < 1e-4
