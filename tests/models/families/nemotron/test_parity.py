"""Compares with transformers, using real widths and random weights, and full depth on a GPU."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from cuda_cache.cuda import CudaDevice
from cuda_cache.device import Device
from models.conformer.encoder import ENCODER_FRAME_MS, ENCODER_FRAME_SAMPLES
from models.families.nemotron.padding import (
    TAIL_PADDING_SAMPLES,
    count_chunks,
    get_padded_sample_count,
)
from models.types import SAMPLE_RATE
from tests.support.checkpoints import NEMOTRON_VARIANTS, make_random_nemotron
from tests.support.data import make_synthetic_audio
from tests.support.model_harness import ModelHarness, compute_relative_error

RING_WRAP_SAMPLES = 84 * ENCODER_FRAME_SAMPLES  # enough audio to wrap every ring buffer
FILE_CHUNK_FRAMES = 14
GERMAN_PROMPT_ID = 9


@pytest.fixture(autouse=True)
def _disable_speech_gate(monkeypatch):
    monkeypatch.setattr("models.auxiliary.vad.SPEECH_THRESHOLD", 0.0)


class ReferenceModel:
    """A random transformers model, which is also saved as a checkpoint in `directory`."""

    def __init__(self, directory, variant, device_type, layer_count, **encoder_overrides):
        self.directory, self.variant, self.device_type = directory, variant, device_type
        self.model = make_random_nemotron(
            directory, variant, layer_count, device_type, **encoder_overrides
        )
        mel_bins = self.model.config.encoder_config.num_mel_bins
        self.extractor = transformers.NemotronAsrStreamingFeatureExtractor(feature_size=mel_bins)
        self.options = {"language": "de-DE"} if variant == "3.5" else {}

    def make_inputs(self, samples, chunk_frames):
        """Return offline inputs for `samples` and the tail padding that a stream appends."""
        padding = get_padded_sample_count(len(samples), chunk_frames) - len(samples)
        audio = np.pad(samples, (0, padding)).astype(np.float32) / 32768
        features = self.extractor(audio, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        inputs = dict(features.to(self.device_type))
        if self.variant == "3.5":
            inputs["prompt_ids"] = torch.tensor([GERMAN_PROMPT_ID], device=self.device_type)
        return inputs | {"num_lookahead_tokens": chunk_frames - 1}

    def compute_frames(self, samples, chunk_frames, model=None):
        model, inputs = model or self.model, self.make_inputs(samples, chunk_frames)
        inputs["input_features"] = inputs["input_features"].to(model.dtype)
        frames = model.get_audio_features(**inputs).pooler_output[0]
        return frames[: count_chunks(len(samples), chunk_frames) * chunk_frames]

    def make_harness(self, dtype=torch.float32, **settings):
        device = Device() if self.device_type == "cpu" else CudaDevice(dtype=dtype)
        return ModelHarness(self.directory, device, **settings)


@pytest.fixture(scope="module", params=list(NEMOTRON_VARIANTS))
def reference(request, device_type, tmp_path_factory):
    layer_count = 24 if device_type == "cuda" and request.param == "english" else 2
    directory = tmp_path_factory.mktemp("nemotron")
    return ReferenceModel(directory, request.param, device_type, layer_count)


def get_pipeline(harness, is_live):
    return harness.model.live_pipeline if is_live else harness.model.file_pipeline


def encode_recordings(harness, recordings, is_live, **options):
    """Stream each recording through the engine, and return the frames that its decoder received."""
    pipeline = get_pipeline(harness, is_live)

    def record_frames(stream, frames, on_result, result):
        frames.append(pipeline.pool["frames"][stream.slot, : stream.end].clone())
        on_result((stream.end, ()))  # skip decoding, as random weights emit at every iteration

    gates = [harness.open_stream(is_live, **options) for _ in recordings]
    frames_by_stream = [[] for _ in recordings]
    for gate, frames in zip(gates, frames_by_stream):
        stream = gate._inner
        stream.on_result = partial(record_frames, stream, frames, stream.on_result)
    feed_sizes = [
        3000 + 977 * (index % 7) if is_live else len(samples)
        for index, samples in enumerate(recordings)
    ]
    harness.feed_streams(gates, recordings, feed_sizes)
    return [torch.cat(frames) for frames in frames_by_stream]


def make_boundary_recordings(chunk_frames):
    """Return audio that ends in each frame of a chunk, and on both sides of a chunk boundary."""
    frame_count = count_chunks(RING_WRAP_SAMPLES, chunk_frames) * chunk_frames
    boundary = frame_count * ENCODER_FRAME_SAMPLES - TAIL_PADDING_SAMPLES
    lengths = [1, 700, boundary, boundary + 1]
    lengths += [
        boundary + frame * ENCODER_FRAME_SAMPLES + 163 * (1 + frame % 7)
        for frame in range(chunk_frames)
    ]
    return [make_synthetic_audio(length, seed) for seed, length in enumerate(lengths)]


@pytest.mark.parametrize("lookahead_index", range(4))
def test_live_frames_match_for_every_lookahead_and_length(reference, lookahead_index):
    chunk_frames = NEMOTRON_VARIANTS[reference.variant]["lookahead_frames"][lookahead_index] + 1
    harness = reference.make_harness(chunk_ms=ENCODER_FRAME_MS * chunk_frames, max_streams=20)
    harness.fill_pools_with_nan()
    recordings = make_boundary_recordings(chunk_frames)
    outputs = encode_recordings(harness, recordings, is_live=True, **reference.options)
    for actual, samples in zip(outputs, recordings):
        expected = reference.compute_frames(samples, chunk_frames)
        assert compute_relative_error(actual, expected) < 1e-4


def test_file_frames_match(reference):
    harness = reference.make_harness()
    harness.fill_pools_with_nan()
    lengths = (1, 20_000, 130_001, 480_000)
    recordings = [make_synthetic_audio(length, seed=length) for length in lengths]
    outputs = encode_recordings(harness, recordings, is_live=False, **reference.options)
    for actual, samples in zip(outputs, recordings):
        expected = reference.compute_frames(samples, FILE_CHUNK_FRAMES)
        assert compute_relative_error(actual, expected) < 1e-4


def test_frames_match_with_biases_and_input_scaling(device_type, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_mel_bins": 80}
    flags = {"attention_bias": True, "convolution_bias": True, "scale_input": True}
    reference = ReferenceModel(tmp_path, "english", device_type, layer_count=2, **sizes, **flags)
    samples = make_synthetic_audio(120_000)
    harness = reference.make_harness(chunk_ms=160, max_streams=2)
    [actual] = encode_recordings(harness, [samples], is_live=True)
    assert compute_relative_error(actual, reference.compute_frames(samples, chunk_frames=2)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("is_live", [True, False])
def test_bf16_error_is_at_most_twice_that_of_transformers(reference, is_live):
    if reference.device_type == "cpu":
        pytest.skip("the CPU computes in fp32")
    harness = reference.make_harness(torch.bfloat16, max_streams=4)
    samples = make_synthetic_audio(200_000)
    chunk_frames = get_pipeline(harness, is_live).config.chunk_frames
    [actual] = encode_recordings(harness, [samples], is_live, **reference.options)
    expected = reference.compute_frames(samples, chunk_frames)
    bf16_model = copy.deepcopy(reference.model).bfloat16()
    bf16_frames = reference.compute_frames(samples, chunk_frames, bf16_model)
    keel_error = compute_relative_error(actual, expected)
    transformers_error = compute_relative_error(bf16_frames, expected)
    print("bf16 error of Keel and of transformers:", keel_error, transformers_error)
    assert keel_error <= 2 * transformers_error


@pytest.mark.parametrize("is_live", [True, False])
def test_greedy_tokens_match_with_0_1_and_10_symbols_per_frame(device_type, tmp_path, is_live):
    reference = ReferenceModel(tmp_path, "english", device_type, layer_count=1)
    model, blank_id = reference.model, reference.model.config.blank_token_id
    model.decoder.decoder_projector.weight *= 3
    model.joint.head.bias[blank_id] += 1.0
    model.save_pretrained(tmp_path)
    harness = reference.make_harness(chunk_ms=160)
    harness.fill_pools_with_nan()
    recordings = [make_synthetic_audio(70_000 + 9000 * seed, seed) for seed in range(3)]
    if is_live:
        listeners = harness.transcribe_live(recordings, [999, 2560, 40_000])
        transcripts = [listener.final for listener in listeners]
    else:
        transcripts = harness.transcribe_files(recordings)

    symbol_counts = set()
    for transcript, samples in zip(transcripts, recordings):
        inputs = reference.make_inputs(samples, 2 if is_live else FILE_CHUNK_FRAMES)
        result = model.generate(**inputs, max_new_tokens=2000, return_dict_in_generate=True)
        labels, durations = result.sequences[0, 1:], result.durations[0, 1:]
        is_token = labels != blank_id
        assert [word.tokens[0].id for word in transcript.words] == labels[is_token].tolist()
        token_frames = (durations.cumsum(0) - durations)[is_token]
        # The times of later tokens are clamped to the audio's duration.
        expected_frames = token_frames[token_frames < len(samples) // ENCODER_FRAME_SAMPLES - 1]
        actual_frames = [round(1000 * word.start / ENCODER_FRAME_MS) for word in transcript.words]
        assert actual_frames[: len(expected_frames)] == expected_frames.tolist()
        symbol_counts |= set(token_frames.bincount().tolist())
    assert {0, 1, 10} <= symbol_counts
