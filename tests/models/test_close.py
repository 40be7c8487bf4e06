"""Closing a model returns all of its memory, without a garbage collection."""

import gc

import pytest
import torch

from tests.support.checkpoints import make_random_parakeet
from tests.support.data import NEMO_HYBRID, WHISPER_TINY, get_test_checkpoint, load_test_clips
from tests.support.model_harness import ModelHarness

SOURCES = {
    "nemotron": get_test_checkpoint("nemotron-3.5"),
    "nemo": NEMO_HYBRID,
    "qwen": get_test_checkpoint("qwen3-asr"),
    "whisper": WHISPER_TINY,
}


def count_tensors():
    return sum(type(value) is torch.Tensor for value in gc.get_objects())


@pytest.fixture
def disabled_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=[*SOURCES, "parakeet"])
def source(request, tmp_path):
    if request.param == "parakeet":
        make_random_parakeet(tmp_path)
    return SOURCES.get(request.param, tmp_path)


@pytest.mark.usefixtures("disabled_gc")
def test_close_frees_every_tensor_and_the_budget(device, source):
    gc.collect()
    initial_tensor_count = count_tensors()
    harness = ModelHarness(source, device)
    gc.collect()  # the cycles that transformers leaves while it reads a checkpoint
    recordings = [load_test_clips()[2].samples]
    harness.transcribe_files(recordings, word_timestamps=True, keywords=("oscar",))
    harness.transcribe_live(recordings, [8000])
    assert count_tensors() > initial_tensor_count

    vad_memory = harness.vad.context.memory
    harness.model.close()
    usage = harness.memory.get_usage()
    assert (usage["weights"], usage["state"]) == (vad_memory.weight_bytes, vad_memory.pool_bytes)
    assert len(harness.run_coroutine(harness.vad.find_speech(recordings[0]))) > 0

    harness.loaded.close()
    usage = harness.memory.get_usage()
    assert (usage["weights"], usage["state"], usage["graphs"]) == (0, 0, 0)
    assert count_tensors() <= initial_tensor_count
