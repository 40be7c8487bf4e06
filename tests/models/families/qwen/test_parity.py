"""Compares Qwen3-ASR with transformers, with random weights at the released models' widths."""

import copy

import numpy as np
import pytest
import torch

from cuda_cache.cuda import CudaDevice
from cuda_cache.lease import Lease
from models.audio.gain import FULL_SCALE
from models.types import SAMPLE_RATE, DecodeOptions, Word
from tests.support.checkpoints import convert_to_original_layout, make_random_qwen
from tests.support.data import get_test_checkpoint, make_silence, make_synthetic_audio
from tests.support.model_harness import ModelHarness, compute_relative_error, make_fp32_device

CLIP_SECONDS = [0.2, 0.5, 0.93, 1.0, 7.99, 8.0, 8.011, 16.4, 30]
QUIET_THEN_LOUD_AUDIO = np.concatenate(
    [
        make_silence(3),
        make_synthetic_audio(6 * SAMPLE_RATE) // 500,
        make_synthetic_audio(8 * SAMPLE_RATE + 77) * 3,
    ]
)
FORCED_TOKENS = list(range(300, 320))
MAX_NEW_TOKENS = 20
VOCAB_SIZE = 1000


def convert_to_float(samples):
    return samples.astype(np.float32) / FULL_SCALE


class ModelPair:
    """One random checkpoint, loaded by transformers (`reference`) and by Keel (`harness`)."""

    def __init__(self, checkpoint_directory, device_type, **sizes):
        self.checkpoint_directory = checkpoint_directory
        self.device_type = device_type
        self.reference, self.processor = make_random_qwen(
            checkpoint_directory, get_test_checkpoint("qwen3-asr"), device_type, **sizes
        )
        self.harness = ModelHarness(
            checkpoint_directory, make_fp32_device(device_type), memory_limit="20GiB"
        )

    def build_reference_inputs(self, samples, **request):
        inputs = self.processor.apply_transcription_request(convert_to_float(samples), **request)
        return inputs.to(self.device_type)

    def compute_reference_logits(self, samples, reference=None):
        reference = reference or self.reference
        inputs = self.build_reference_inputs(samples, language="German", prompt="Kiel, ok")
        forced_tokens = torch.tensor(FORCED_TOKENS, device=self.device_type)
        tokens = torch.cat([inputs.input_ids[0], forced_tokens])[None]
        features = inputs.input_features.to(reference.dtype)
        return reference(tokens, features, inputs.input_features_mask).logits[0]


def compute_logits(harness, recordings):
    """Return the logits at every position of each recording. The recordings share batches."""
    recognizer = harness.model.recognizer
    text_decoder = recognizer.decoder._model
    options = DecodeOptions(language="de", prompt="ok", keywords=("Kiel,",))

    async def prefill_recording(samples):
        with Lease() as lease:
            prompt = await recognizer.adapter.encode_audio(samples, options, MAX_NEW_TOKENS, lease)
            tokens = prompt.tokens + FORCED_TOKENS
            await recognizer.decoder.prefill(prompt.kv_offset, tokens)
            hidden = text_decoder.kv_pool["hidden"][prompt.kv_offset :][: len(tokens)]
            return text_decoder.compute_logits(hidden, None)[:, :VOCAB_SIZE]

    harness.fill_pools_with_nan()
    return harness.run_coroutines(map(prefill_recording, recordings))


@pytest.fixture(scope="module", params=["0.6B", "1.7B"])
def pair(request, device_type, tmp_path_factory):
    is_large = request.param == "1.7B"
    if is_large:
        layers = (1, 1)
    elif device_type == "cuda":
        layers = (18, 28)  # the full depth
    else:
        layers = (2, 2)
    return ModelPair(tmp_path_factory.mktemp("qwen"), device_type, large=is_large, layers=layers)


def test_logits_match_transformers_at_every_clip_length(pair):
    recordings = [QUIET_THEN_LOUD_AUDIO]
    for seed, seconds in enumerate(CLIP_SECONDS):
        recordings.append(make_synthetic_audio(int(seconds * SAMPLE_RATE), seed) // (1 + seed))
    for actual, samples in zip(compute_logits(pair.harness, recordings), recordings):
        assert compute_relative_error(actual, pair.compute_reference_logits(samples)) < 1e-4


@pytest.mark.gpu
def test_16_bit_error_is_at_most_twice_that_of_transformers(pair):
    if pair.device_type == "cpu":
        pytest.skip("the CPU computes in fp32")
    samples = QUIET_THEN_LOUD_AUDIO
    [actual] = compute_logits(
        ModelHarness(pair.checkpoint_directory, CudaDevice(), memory_limit="20GiB"), [samples]
    )
    reference_bf16 = pair.compute_reference_logits(
        samples, copy.deepcopy(pair.reference).bfloat16()
    )
    expected = pair.compute_reference_logits(samples)
    error = compute_relative_error(actual, expected)
    reference_error = compute_relative_error(reference_bf16, expected)
    print("bf16 error of Keel and of transformers:", error, reference_error)
    assert error <= 2 * reference_error


def test_generate_matches_greedy_tokens_with_any_draft(pair):
    samples, recognizer = make_synthetic_audio(2 * SAMPLE_RATE), pair.harness.model.recognizer
    inputs = pair.build_reference_inputs(samples)
    output = pair.reference.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    expected = output[0, -MAX_NEW_TOKENS:].tolist()

    async def generate_tokens(draft):
        with Lease() as lease:
            prompt = await recognizer.adapter.encode_audio(
                samples, DecodeOptions(), MAX_NEW_TOKENS, lease
            )
            result = await recognizer.decoder.generate(
                prompt.kv_offset, prompt.tokens, max_new_tokens=MAX_NEW_TOKENS, draft=draft
            )
            return result.tokens

    drafts = [[], expected, expected[:7], [*expected[:9], 5, *expected[10:]], [5] * 40]
    assert pair.harness.run_coroutines(map(generate_tokens, drafts)) == [expected] * len(drafts)


def compute_reference_word_times(reference, processor, samples, text):
    words = processor.split_words_for_alignment(text)
    prompt = "<|audio_start|><|audio_pad|><|audio_end|>"
    prompt += "".join(f"{word}<timestamp><timestamp>" for word in words)
    inputs = processor(text=[prompt], audio=[convert_to_float(samples)]).to(reference.device)
    timestamp_id = processor.tokenizer.convert_tokens_to_ids("<timestamp>")
    [aligned_words] = processor.decode_forced_alignment(
        reference(**inputs).logits, inputs.input_ids, [words], timestamp_id
    )
    return [(word["start_time"], word["end_time"]) for word in aligned_words]


@pytest.mark.parametrize("layout", ["hf", "original"])
def test_aligner_word_times_match_transformers(device_type, tmp_path, layout):
    checkpoint, aligner_directory = get_test_checkpoint("qwen3-asr"), tmp_path / "hf"
    reference, processor = make_random_qwen(
        aligner_directory, checkpoint, device_type, layers=(1, 1), aligner=True
    )
    # Sharper attention makes the timestamp tokens get different classes.
    reference.model.language_model.layers[0].self_attn.q_norm.weight *= 10
    reference.save_pretrained(aligner_directory)
    if layout == "original":
        aligner_directory = convert_to_original_layout(aligner_directory, tmp_path / layout)
    harness = ModelHarness(
        checkpoint,
        make_fp32_device(device_type),
        aligner=str(aligner_directory),
        memory_limit="20GiB",
    )
    aligner, samples = (
        harness.model.recognizer.adapter.aligner,
        make_synthetic_audio(5 * SAMPLE_RATE),
    )
    word_texts = ["Tango,", " it's", " nine", "二", "午。", " zulu."]
    words = [Word(text, 0, 0, []) for text in word_texts]

    assert harness.run_coroutine(aligner.align_words(words, samples, "en"))
    expected = compute_reference_word_times(reference, processor, samples, "".join(word_texts))
    assert [(word.start, word.end) for word in words] == expected
    assert len({word.start for word in words}) > 1
    merged_words = [Word(text, 0, 0, []) for text in ["Tango, it's nine", " -", "二午。", " zulu."]]
    assert harness.run_coroutine(aligner.align_words(merged_words, samples, "zh"))
    assert (merged_words[2].start, merged_words[2].end) == (expected[3][0], expected[4][1])
    assert not harness.run_coroutine(aligner.align_words(words, samples, "th"))
