from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from cuda_cache.arena import CapacityRequest
from cuda_cache.memory import MemoryManager
from models.auxiliary.silero import VAD_WINDOW_SAMPLES
from models.auxiliary.vad import Vad, VadStream
from models.context import ModelContext
from server.engine.loading import create_executor, get_device_profile
from tests.support.data import load_test_clips, make_silence, make_synthetic_audio

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def load_vad(device, stream_count):
    memory = MemoryManager(device)
    context = ModelContext(
        memory=memory.create_scope("vad"),
        profile=get_device_profile(device),
        stream_capacity=CapacityRequest(stream_count),
    )
    vad = Vad(context)
    memory.plan_and_allocate()
    return vad, create_executor(memory, [vad])


def run_reference_vad(samples):
    model = torch.jit.load(Path(find_spec("silero_vad").origin).parent / "data" / "silero_vad.jit")
    windows = torch.from_numpy(samples).unfold(0, VAD_WINDOW_SAMPLES, VAD_WINDOW_SAMPLES)
    return [float(model(window[None] / 32768, 16000)) for window in windows]


def test_batched_streams_match_the_reference_for_any_frame_size(device):
    vad, executor = load_vad(device, stream_count=3)
    vad.pool["state"].fill_(float("nan"))
    speech = np.concatenate([make_silence(0.5), load_test_clips()[3].samples, make_silence(0.5)])
    recordings, outputs = [speech, speech, make_synthetic_audio(len(speech))], [[], [], []]
    for samples in recordings:
        samples[0] = 9000  # a loud first sample disables the gain for quiet streams
    streams = [VadStream(vad, Mock(on_vad_output=output.extend)) for output in outputs]
    for tick in range(len(speech) // 300 + 1):
        for stream, samples, frame_size in zip(streams, recordings, (300, 17_001, 1600)):
            stream.feed(samples[tick * frame_size : (tick + 1) * frame_size].tobytes())
        executor.step()
    executor.run_until_idle()
    for output, samples in zip(outputs, recordings):
        assert output == pytest.approx(run_reference_vad(samples), abs=2e-4)
    assert max(outputs[0]) > 0.9


def test_quiet_stream_matches_the_reference_on_amplified_audio(device):
    (vad, executor), output = load_vad(device, stream_count=1), []
    quiet_speech = load_test_clips()[3].samples // 100
    VadStream(vad, Mock(on_vad_output=output.extend)).feed(quiet_speech.tobytes())
    executor.run_until_idle()
    assert output == pytest.approx(run_reference_vad(8 * quiet_speech), abs=2e-4)


def test_stream_with_backlog_catches_up_in_large_steps(device):
    (vad, executor), outputs = load_vad(device, stream_count=1), []
    pcm = make_synthetic_audio(200 * VAD_WINDOW_SAMPLES).tobytes()
    VadStream(vad, Mock(on_vad_output=outputs.append)).feed(pcm)
    executor.run_until_idle()
    assert list(map(len, outputs)) == [48, 48, 48, 48, 5, 3]
