"""Injects decoding failures into whisper-tiny, and checks that a fallback pass repairs them."""

import pytest

from models.autoregressive.decoder import GenerationResult
from models.types import DecodeOptions
from tests.models.families.whisper.helpers import LONG_SPEECH_CLIP, SHORT_SPEECH_CLIP, get_token_ids
from tests.support.data import load_speech_clip, load_test_clips, normalize_words

TASK_TOKEN_COUNT = 4  # from <|startoftranscript|> to <|notimestamps|>


def test_token_limit_splits_window_instead_of_truncating_text(harness, monkeypatch):
    samples = load_test_clips()[12].samples
    [unsplit] = harness.transcribe_files([samples], language="en")
    monkeypatch.setattr(harness.model.recognizer, "get_token_limit", lambda sample_count: 20)
    [split] = harness.transcribe_files([samples], language="en")
    assert len(get_token_ids(unsplit)) > 35
    assert abs(len(normalize_words(split.text)) - len(normalize_words(unsplit.text))) <= 3


def test_repeated_prompt_is_kept_only_if_it_matches_speech(harness, monkeypatch):
    clip, decoder = load_speech_clip(SHORT_SPEECH_CLIP), harness.model.recognizer.decoder
    generate = decoder.generate

    async def generate_prompt_copy(kv_offset, prompt_tokens, **options):
        if len(prompt_tokens) == TASK_TOKEN_COUNT:
            return await generate(kv_offset, prompt_tokens, **options)
        tokens = prompt_tokens[1:-TASK_TOKEN_COUNT]
        return GenerationResult(tokens=tokens, logprobs=[-0.1] * len(tokens), is_complete=True)

    monkeypatch.setattr(decoder, "generate", generate_prompt_copy)
    [unrelated] = harness.transcribe_files([clip.samples], keywords=("Kubernetes", "Grafana"))
    [matching] = harness.transcribe_files(
        [clip.samples], prompt="You don't mean that you THAWT me so silly?"
    )
    assert normalize_words(unrelated.text) == normalize_words(clip.text)
    assert "THAWT" in matching.text


def test_skipped_sentence_is_detected_and_decoded_again(harness, monkeypatch):
    samples, decoder = load_speech_clip(LONG_SPEECH_CLIP).samples, harness.model.recognizer.decoder
    generate, results = decoder.generate, []

    async def truncate_first_result(*arguments, **options):
        result = await generate(*arguments, **options)
        results.append(result)
        if len(results) > 1:
            return result
        return GenerationResult(
            tokens=result.tokens[:20], logprobs=result.logprobs[:20], is_complete=True
        )

    monkeypatch.setattr(decoder, "generate", truncate_first_result)
    [final] = harness.transcribe_files([samples], language="en")
    assert "harshly" in final.text
    assert len(results) == 3


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (DecodeOptions(keywords=("Ada", "C++")), " Ada, C++."),
        (DecodeOptions(prompt="and then,"), " and then."),
        (DecodeOptions(keywords=("Ada",), prompt="Why?"), " Ada Why?"),
        (DecodeOptions(prompt="广州"), " 广州。"),
    ],
)
def test_context_always_ends_its_sentence(harness, options, expected_text):
    recognizer = harness.model.recognizer
    tokens = recognizer.adapter._special_tokens.build_context_tokens(options)
    assert b"".join(map(recognizer.tokenizer.get_token_bytes, tokens)).decode() == expected_text
