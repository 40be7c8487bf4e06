"""Compares with transformers, using random weights."""

import copy

import numpy as np
import pytest
import torch
import transformers

from cuda_cache.cuda import CudaDevice
from models.conformer.blocks import ENCODER_FRAME_SAMPLES
from models.conformer.full_context.packing import BLOCK_FRAMES, BLOCK_SAMPLES
from models.families.parakeet.padding import MAX_PADDED_CLIP_SAMPLES, get_silence_padding
from models.features.mel import HOP_SAMPLES
from models.types import MAX_WINDOW_SAMPLES, SAMPLE_RATE
from tests.models.families.parakeet.helpers import encode_clips, recognize_clips
from tests.support.checkpoints import PARAKEET_BLANK_ID, PARAKEET_HEADS, make_random_parakeet
from tests.support.data import make_synthetic_audio
from tests.support.model_harness import ModelHarness, compute_relative_error, make_fp32_device

ENCODER_OVERRIDES = {
    "tdt": {},
    "rnnt": {"attention_bias": True, "convolution_bias": True, "scale_input": True},
    "ctc": {"attention_bias": True, "conv_kernel_size": 5, "num_mel_bins": 80},
}
REAL_WIDTHS = {
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "intermediate_size": 4096,
    "subsampling_conv_channels": 256,
}
# A clip gains an encoder frame one hop after each multiple of ENCODER_FRAME_SAMPLES.
BOUNDARY_LENGTHS = [
    5 * BLOCK_SAMPLES + frame * ENCODER_FRAME_SAMPLES + offset
    for frame in range(BLOCK_FRAMES)
    for offset in (-1, 0, HOP_SAMPLES - 1, HOP_SAMPLES, (2 + frame) * HOP_SAMPLES + 7)
]
EXTREME_LENGTHS = [700, MAX_WINDOW_SAMPLES, MAX_PADDED_CLIP_SAMPLES, MAX_PADDED_CLIP_SAMPLES + 1]


class ReferenceModel:
    """A random transformers model, which is also saved as a checkpoint in `directory`."""

    def __init__(self, directory, head, device_type, **encoder_overrides):
        self.directory, self.head, self.device_type = directory, head, device_type
        self.model = make_random_parakeet(directory, head, **encoder_overrides).to(device_type)
        self.extractor = transformers.AutoProcessor.from_pretrained(directory).feature_extractor

    def make_inputs(self, samples):
        audio = np.pad(samples, get_silence_padding(len(samples))).astype(np.float32) / 32768
        features = self.extractor(audio, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return dict(features.to(self.device_type))

    def compute_frames(self, samples, model=None):
        model, inputs = model or self.model, self.make_inputs(samples)
        inputs["input_features"] = inputs["input_features"].to(model.dtype)
        encoded = model.encoder(**inputs, output_attention_mask=True)
        frames = encoded.last_hidden_state[encoded.attention_mask.bool()]
        return frames if self.head == "ctc" else model.encoder_projector(frames)

    def generate_steps(self, samples):
        """Return a transducer's label, first frame and duration at each step, blanks included."""
        result = self.model.generate(**self.make_inputs(samples), max_new_tokens=4000)
        labels, durations = result.sequences[0, 1:], result.durations[0, 1:]
        return labels, durations.cumsum(0) - durations, durations

    def generate_tokens(self, samples):
        if self.head == "ctc":
            labels = self.model.generate(**self.make_inputs(samples))[0].unique_consecutive()
        else:
            labels, _, _ = self.generate_steps(samples)
        return labels[labels != PARAKEET_BLANK_ID].tolist()

    def make_harness(self):
        harness = ModelHarness(self.directory, make_fp32_device(self.device_type))
        harness.fill_pools_with_nan()
        return harness


@pytest.fixture(scope="module", params=PARAKEET_HEADS)
def reference(request, device_type, tmp_path_factory):
    directory, head = tmp_path_factory.mktemp("parakeet"), request.param
    return ReferenceModel(directory, head, device_type, **ENCODER_OVERRIDES[head])


def make_recordings(lengths):
    return [make_synthetic_audio(length, seed) for seed, length in enumerate(lengths)]


def test_frames_match_alone_and_in_a_batch_of_mixed_lengths(reference):
    harness, recordings = (
        reference.make_harness(),
        make_recordings(EXTREME_LENGTHS + BOUNDARY_LENGTHS),
    )
    for batched, samples in zip(encode_clips(harness, recordings), recordings, strict=True):
        [alone], expected = encode_clips(harness, [samples]), reference.compute_frames(samples)
        assert batched.shape == alone.shape == expected.shape
        assert compute_relative_error(batched, expected) < 1e-4, len(samples)
        assert compute_relative_error(alone, expected) < 1e-4, len(samples)


def test_tokens_match_alone_and_in_a_batch_of_mixed_lengths(reference):
    harness = reference.make_harness()
    recordings = make_recordings(EXTREME_LENGTHS + BOUNDARY_LENGTHS[::7])
    expected = [reference.generate_tokens(samples) for samples in recordings]
    assert len({token for tokens in expected for token in tokens}) > 10
    assert [result.tokens for result in recognize_clips(harness, recordings)] == expected
    assert [recognize_clips(harness, [samples])[0].tokens for samples in recordings] == expected
    assert harness.count_rows_in_use() == 0


@pytest.mark.gpu
def test_bf16_error_is_at_most_twice_that_of_transformers(tmp_path):
    reference = ReferenceModel(tmp_path, "tdt", "cuda", num_hidden_layers=6, **REAL_WIDTHS)
    harness = ModelHarness(tmp_path, CudaDevice(dtype=torch.bfloat16))
    bf16_model = copy.deepcopy(reference.model).bfloat16()
    recordings = make_recordings([30_000, MAX_WINDOW_SAMPLES, 100_000])
    for actual, samples in zip(encode_clips(harness, recordings), recordings):
        expected = reference.compute_frames(samples)
        bf16_frames = reference.compute_frames(samples, bf16_model)
        keel_error = compute_relative_error(actual, expected)
        transformers_error = compute_relative_error(bf16_frames, expected)
        print("bf16 error of Keel and of transformers:", keel_error, transformers_error)
        assert keel_error <= 2 * transformers_error


def test_tdt_word_times_follow_the_predicted_durations(device_type, tmp_path):
    reference = ReferenceModel(tmp_path, "tdt", device_type)
    samples = make_synthetic_audio(300_000)
    labels, start_frames, durations = reference.generate_steps(samples)
    is_word = (labels != PARAKEET_BLANK_ID) & (labels > 1)  # 0 and 1 are control tokens
    assert durations[is_word].unique().tolist() == [0, 1, 2, 3, 4]
    frames = torch.stack([start_frames, start_frames + durations.clamp(min=1)], 1)[is_word]
    expected = (frames * ENCODER_FRAME_SAMPLES).clamp(max=len(samples)).cpu().numpy() / SAMPLE_RATE
    [result] = recognize_clips(reference.make_harness(), [samples])
    actual = [(word.start, word.end) for word in result.transcript.words]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("head", ["tdt", "rnnt"])
def test_decoding_advances_one_frame_at_the_symbol_limit(device_type, tmp_path, head):
    reference, token, frame_count = ReferenceModel(tmp_path, head, device_type), 5, 25
    reference.model.config.max_symbols_per_step = 3
    reference.model.joint.head.bias[token] += 100
    if head == "tdt":  # always a duration of 0, with which transformers never advances
        reference.model.joint.head.bias[PARAKEET_BLANK_ID + 1] += 100
    reference.model.save_pretrained(tmp_path)
    samples = make_synthetic_audio(frame_count * ENCODER_FRAME_SAMPLES)
    [result] = recognize_clips(reference.make_harness(), [samples])
    assert result.tokens == [token] * 3 * frame_count
    start_frames = [w.start * SAMPLE_RATE / ENCODER_FRAME_SAMPLES for w in result.transcript.words]
    assert start_frames == pytest.approx(np.arange(frame_count).repeat(3))
