"""For every family, the graph of every bucket gives the same result as an eager run."""

from unittest.mock import Mock

import pytest

from cuda_cache.cuda import CudaDevice
from models.auxiliary.vad import VadStream
from models.types import DecodeOptions
from tests.support.checkpoints import PARAKEET_HEADS, make_random_nemotron, make_random_parakeet
from tests.support.data import (
    NEMO_HYBRID,
    WHISPER_TINY,
    get_test_checkpoint,
    load_test_clips,
    make_synthetic_audio,
)
from tests.support.graphs import assert_replays_match_eager
from tests.support.model_harness import ModelHarness

pytestmark = pytest.mark.gpu


def check_replays(harness, monkeypatch, transcribe):
    def run_every_stage():
        transcribe()
        VadStream(harness.vad, Mock()).feed(make_synthetic_audio(30_000).tobytes())
        harness.run_coroutine(harness.vad.find_speech(make_synthetic_audio(50_000)))

    assert_replays_match_eager(harness.memory, monkeypatch, run_every_stage)


def check_conformer_replays(harness, monkeypatch, keywords):
    recordings = [make_synthetic_audio(20_000, seed) for seed in range(3)]

    def transcribe():
        harness.transcribe_live(recordings, [4000, 5000, 6000], keywords=keywords)
        harness.transcribe_files(recordings, keywords=keywords)

    check_replays(harness, monkeypatch, transcribe)


@pytest.mark.parametrize("variant", ["english", "3.5"])
def test_nemotron_replays_match_eager(tmp_path, monkeypatch, variant):
    make_random_nemotron(tmp_path, variant, layers=2, device_type="cuda")
    harness = ModelHarness(tmp_path, CudaDevice(), max_streams=1024)
    check_conformer_replays(harness, monkeypatch, keywords=("w5 w7", "w9"))


def test_ctc_replays_match_eager(monkeypatch):
    harness = ModelHarness(NEMO_HYBRID, CudaDevice(), head="ctc")
    check_conformer_replays(harness, monkeypatch, keywords=("kilo",))


@pytest.mark.parametrize("head", PARAKEET_HEADS)
def test_parakeet_replays_match_eager(tmp_path, monkeypatch, head):
    make_random_parakeet(tmp_path, head)
    harness = ModelHarness(tmp_path, CudaDevice())
    # Rows are repeated to fill each bucket, so each clip must fit in one encoder row.
    monkeypatch.setattr("models.families.parakeet.padding.MAX_PADDED_CLIP_SAMPLES", 0)
    recordings = [make_synthetic_audio(3800, seed) for seed in range(3)]
    recognize, options = harness.model.recognizer.recognize_window, DecodeOptions(keywords=("w5",))
    check_replays(
        harness,
        monkeypatch,
        lambda: harness.run_coroutines(recognize(samples, options, ()) for samples in recordings),
    )


def test_whisper_replays_match_eager(monkeypatch):
    harness = ModelHarness(WHISPER_TINY, CudaDevice())
    recordings = [clip.samples for clip in load_test_clips()[4:6]]
    check_replays(
        harness, monkeypatch, lambda: harness.transcribe_files(recordings, word_timestamps=True)
    )


def test_qwen_replays_match_eager(monkeypatch):
    harness = ModelHarness(get_test_checkpoint("qwen3-asr"), CudaDevice())
    recordings = [clip.samples[:15_000] for clip in load_test_clips()[:3]]  # one encoder row each
    check_replays(harness, monkeypatch, lambda: harness.transcribe_files(recordings))
