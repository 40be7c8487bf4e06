"""Test checkpoints, audio clips, and the third-party recordings under KEEL_TEST_DATA."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import soundfile

from models.loading.naming import get_model_name
from models.text.words import is_unspaced, normalize_text
from models.types import SAMPLE_RATE

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures"
NEMO_HYBRID = FIXTURES_DIRECTORY / "hybrid.nemo"
WHISPER_TINY = os.environ.get("KEEL_TEST_WHISPER", "openai/whisper-tiny")
WHISPER_TINY_NAME = get_model_name(WHISPER_TINY)


@dataclass
class Clip:
    path: Path
    entry: dict  # its line of the manifest

    @property
    def text(self):
        return self.entry["text"]

    @property
    def samples(self):
        return soundfile.read(self.path, dtype="int16")[0]


def get_external_data_path(relative_path):
    """Return a path under KEEL_TEST_DATA, or skip the test if that variable is not set."""
    if "KEEL_TEST_DATA" not in os.environ:
        pytest.skip("needs KEEL_TEST_DATA")
    return Path(os.environ["KEEL_TEST_DATA"]) / relative_path


def get_test_checkpoint(name):
    return FIXTURES_DIRECTORY / "checkpoints" / name


def _load_manifest(directory):
    entries = map(json.loads, (directory / "manifest.jsonl").read_bytes().splitlines())
    return [Clip(directory / entry["audio"], entry) for entry in entries]


def load_test_clips():
    """Return the synthetic clips that the test checkpoints transcribe exactly, shortest first."""
    return _load_manifest(FIXTURES_DIRECTORY / "clips")


def load_speech_clips(language="en"):
    """Return the third-party recordings of human speech in `language`."""
    clips = _load_manifest(get_external_data_path("speech"))
    return [clip for clip in clips if clip.entry["language"] == language]


def load_speech_clip(name):
    return next(clip for clip in load_speech_clips() if clip.path.stem == name)


def normalize_words(text):
    """Return lower-case words without punctuation, for exact comparison.

    In scripts without spaces, each character is a word. Numbers keep their spelling.
    """
    spaced = "".join(f" {char} " if is_unspaced(char) else char for char in text.replace("-", " "))
    return list(filter(None, map(normalize_text, spaced.split())))


def make_silence(seconds):
    return np.zeros(int(seconds * SAMPLE_RATE), np.int16)


def concatenate_clips(clips, gap=0.9):
    """Return the samples of `clips` with `gap` seconds after each, and each clip's start time."""
    parts = [np.concatenate([clip.samples, make_silence(gap)]) for clip in clips]
    return np.concatenate(parts), np.cumsum([0, *map(len, parts[:-1])]) / SAMPLE_RATE


def add_noise(samples, snr, seed):
    """Add white noise at a signal-to-noise ratio of `snr` decibels."""
    noise = np.random.default_rng(seed).normal(0, samples.std() / 10 ** (snr / 20), len(samples))
    return (samples + noise).clip(-32768, 32767).astype(np.int16)


def make_synthetic_audio(sample_count, seed=0):
    """Return noise and amplitude-modulated tones, which vary over time as much as speech does."""
    rng, times = np.random.default_rng(seed), np.arange(sample_count) / SAMPLE_RATE
    tones = sum(
        np.sin(2 * np.pi * carrier_hz * times) * np.sin(2 * np.pi * modulation_hz * times) ** 8
        for carrier_hz, modulation_hz in zip(rng.uniform(100, 7000, 12), rng.uniform(0.2, 3, 12))
    )
    return (1500 * tones + rng.normal(0, 100, sample_count)).astype(np.int16)


def make_call(overlap_seconds=1.0, echo_gain=0.0):
    """Return int16 [samples, 2] with three alternating turns, and each turn's (channel, text)."""
    clips = [clip for clip in load_test_clips()[2:8] if clip.text.count(".") == 1][:3]
    overlap_samples = int(overlap_seconds * SAMPLE_RATE)
    starts = np.cumsum([0, *(len(clip.samples) - overlap_samples for clip in clips[:-1])])
    samples = np.zeros((starts[-1] + len(clips[-1].samples) + SAMPLE_RATE, 2))
    for index, (start, clip) in enumerate(zip(starts, clips)):
        samples[start : start + len(clip.samples), index % 2] += clip.samples
    samples += echo_gain * np.roll(samples[:, ::-1], SAMPLE_RATE // 4, 0)
    turns = [(index % 2, clip.text) for index, clip in enumerate(clips)]
    return samples.clip(-32768, 32767).astype(np.int16), turns
