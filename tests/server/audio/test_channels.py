"""Which channels `decode_track_groups` keeps apart, and what each of them then holds."""

import io
import tracemalloc
from collections import defaultdict
from functools import cache

import av
import numpy as np
import pytest

from models.types import MAX_WINDOW_SAMPLES, SAMPLE_RATE
from server.audio import files
from server.audio.chunks import split_into_chunks
from server.audio.container import AudioDecodeError
from server.audio.crosstalk import mute_crosstalk
from tests.support.clients import encode_wav
from tests.support.data import load_test_clips

CALL_SAMPLES = 24 * SAMPLE_RATE  # longer than one block of the analysis


@cache
def load_voice(clip_index, start_seconds):
    """Return CALL_SAMPLES of floats, which hold one clip from `start_seconds`."""
    samples = load_test_clips()[clip_index].samples.astype(float)
    padded = np.pad(samples / np.abs(samples).max() / 3, (0, CALL_SAMPLES))
    return delay(padded, start_seconds)[:CALL_SAMPLES]


def load_sides():
    """Return the two sides of a call, which both take turns and overlap."""
    return load_voice(5, 0) + load_voice(4, 18), load_voice(6, 3) + load_voice(7, 11)


def delay(samples, seconds):
    return np.pad(samples, (int(seconds * SAMPLE_RATE), 0))[: len(samples)]


def reverberate(samples, seed):
    response = make_noise(1, seed)[:8000] * np.logspace(0, -3, 8000)
    spectrum = np.fft.rfft(samples) * np.fft.rfft(response / np.linalg.norm(response), len(samples))
    return np.fft.irfft(spectrum)


def make_noise(rms, seed=0):
    return np.random.default_rng(seed).normal(0, rms, CALL_SAMPLES)


def make_music(rms, seed):
    """Return random chords of 0.4 s."""
    time = np.arange(6400) / SAMPLE_RATE
    pitches = 220 * 2 ** (np.random.default_rng(seed).integers(36, size=(60, 4, 1)) / 12)
    music = (np.sin(2 * np.pi * pitches * time).sum(1) * np.exp(-4 * time)).ravel()
    return rms * music / music.std()


def decode_channels(file, channel_mode="auto"):
    """Return the samples of each decoded channel, as floats."""
    channels = defaultdict(bytes)
    for chunk in next(files.decode_track_groups(file, 1000, channel_mode)):
        channels[chunk.channel] += chunk.pcm
    return {channel: np.frombuffer(pcm, np.int16) / 32768 for channel, pcm in channels.items()}


def encode_channels(channels):
    return encode_wav(np.stack(channels, 1))


def encode_surround(channels):
    file = io.BytesIO()
    with av.open(file, "w", format="wav") as output:
        stream = output.add_stream("pcm_f32le", rate=SAMPLE_RATE, layout="5.1")
        frame = av.AudioFrame.from_ndarray(np.stack(channels).astype(np.float32), "fltp", "5.1")
        frame.sample_rate = SAMPLE_RATE
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file


def compute_energy(samples):
    return np.vdot(samples, samples)


ORDINARY_STEREO = {
    "identical": lambda speech: (speech, speech),
    "panned": lambda speech: (0.1 * speech + make_noise(0.001), speech),
    "delayed": lambda speech: (speech, delay(speech, 0.02)),
    "louder channel delayed": lambda speech: (0.3 * speech, delay(speech, 0.2)),
    "reverberant": lambda speech: (reverberate(speech, 0), reverberate(speech, 1)),
    "inverted": lambda speech: (speech, -speech),
    "dead channel": lambda speech: (0 * speech, speech),
    "hissing channel": lambda speech: (speech, make_noise(0.001)),
    "independent noise": lambda speech: (speech + make_noise(0.02), speech + make_noise(0.02, 1)),
    "music": lambda speech: (speech + make_music(0.02, 0), speech + make_music(0.02, 1)),
    "panned music": lambda speech: (
        speech + make_music(0.03, 0) * (np.arange(CALL_SAMPLES) // 6400 % 2),
        speech + make_music(0.03, 1) * (1 - np.arange(CALL_SAMPLES) // 6400 % 2),
    ),
}
LEAKS = {
    "none": lambda speech: 0 * speech,
    "crosstalk": lambda speech: 0.25 * speech,
    "echo": lambda speech: 0.2 * delay(speech, 0.3),
    "reverberant echo": lambda speech: 0.1 * reverberate(delay(speech, 0.15), 0),
}


@pytest.mark.parametrize("layout", ORDINARY_STEREO)
def test_auto_mixes_ordinary_stereo(layout):
    channels = ORDINARY_STEREO[layout](sum(load_sides()))
    assert list(decode_channels(encode_channels(channels))) == [None]


@pytest.mark.parametrize("leak", LEAKS)
def test_auto_separates_call_and_mutes_only_the_leak(leak):
    sides = load_sides()
    leaks = [LEAKS[leak](side) for side in reversed(sides)]
    noisy_sides = [sides[index] + leaks[index] + make_noise(3e-4, index) for index in (0, 1)]
    decoded = decode_channels(encode_channels(noisy_sides))
    assert list(decoded) == [0, 1]
    for side, leaked, samples in zip(sides, leaks, decoded.values()):
        assert compute_energy(side[samples == 0]) < 0.01 * compute_energy(side)
        is_leak_audible = (side == 0) & (samples != 0)
        assert compute_energy(leaked[is_leak_audible]) <= 0.1 * compute_energy(leaked)


def test_auto_keeps_quiet_side_that_never_speaks_alone():
    quiet = 0.04 * load_voice(4, 1)
    decoded = decode_channels(encode_channels([load_voice(10, 0), quiet]))
    assert compute_energy(quiet[decoded[1] == 0]) < 0.01 * compute_energy(quiet)


def test_auto_separates_call_with_one_side_silent_for_minutes():
    first, second = load_voice(10, 0), load_voice(4, 1)
    channels = [np.tile(first, 8), np.concatenate([np.zeros(7 * CALL_SAMPLES), second])]
    assert list(decode_channels(encode_channels(channels))) == [0, 1]


def test_auto_keeps_audio_that_both_sides_share_in_one_channel():
    announcement = load_voice(0, 22)
    sides = load_voice(10, 0), load_voice(11, 9)
    decoded = decode_channels(encode_channels([side + announcement for side in sides]))
    assert compute_energy(announcement[decoded[0] == 0]) < 0.01 * compute_energy(announcement)
    assert compute_energy(announcement[decoded[1] != 0]) < 0.01 * compute_energy(announcement)


def test_auto_mixes_channels_with_same_audio_and_separates_the_others():
    first, second = load_sides()
    assert list(decode_channels(encode_channels([first, 0.7 * first, second]))) == [0, 2]


@pytest.mark.parametrize(("make_background", "bleed_gain"), [(make_noise, 0), (make_music, 1)])
def test_auto_keeps_surround_center_apart_from_louder_channels(make_background, bleed_gain):
    speech = sum(load_sides())
    channels = [make_background(0.15, seed % 2) + bleed_gain * speech for seed in range(6)]
    channels[2] = speech
    assert decode_channels(encode_surround(channels))[2] == pytest.approx(speech, abs=1e-4)


def test_auto_mixes_surround_with_same_audio_in_every_channel():
    assert list(decode_channels(encode_surround([sum(load_sides())] * 6))) == [None]


def test_mix_averages_the_sides_of_a_call():
    decoded = decode_channels(encode_channels(load_sides()), "mix")
    assert np.allclose(decoded[None], sum(load_sides()) / 2, atol=1e-4)


def test_separate_leaves_identical_channels_unchanged():
    speech = load_voice(5, 0)
    decoded = decode_channels(encode_channels([speech, speech]), "separate")
    assert np.allclose([decoded[0], decoded[1]], speech, atol=1e-4)


def test_separate_rejects_more_channels_than_the_limit():
    with pytest.raises(AudioDecodeError, match=r"9 channels; the limit .* is 8"):
        decode_channels(encode_wav(np.zeros((100, 9))), "separate")


@pytest.mark.parametrize("sample_count", [1, 300, 3000])
def test_every_step_accepts_very_short_stereo(sample_count):
    audio = np.stack([make_noise(0.1, seed)[:sample_count] for seed in (0, 1)], 1)
    assert len(decode_channels(encode_wav(audio))[None]) == sample_count
    assert np.concatenate(list(mute_crosstalk([audio], None))).shape == audio.shape


@pytest.mark.parametrize(
    ("channel_gains", "repeat_count", "expected_decode_count"),
    [([1], 7, 1), ([1, 1], 7, 1), ([1, 0], 1, 1), ([1, 0], 7, 2)],
)
def test_auto_decodes_twice_only_after_long_analysis(
    monkeypatch, channel_gains, repeat_count, expected_decode_count
):
    calls, read_track = [], files.read_track
    monkeypatch.setattr(files, "read_track", lambda *args: calls.append(args) or read_track(*args))
    speech = np.tile(sum(load_sides()), repeat_count)
    decoded = decode_channels(encode_channels([gain * speech for gain in channel_gains]))
    assert len(calls) == expected_decode_count
    assert np.allclose(decoded[None], np.mean(channel_gains) * speech, atol=1e-4)


def test_auto_decodes_long_call_in_memory_that_does_not_grow():
    def measure_peak_bytes(repeat_count):
        file = encode_channels([np.tile(side, repeat_count) for side in load_sides()])
        tracemalloc.start()
        for _ in next(files.decode_track_groups(file, 1000, "auto")):
            pass
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(14) < 1.25 * measure_peak_bytes(6)


def test_split_into_chunks_orders_channels_by_start_and_covers_each():
    audio = np.stack([np.tile(side, 4) for side in load_sides()], 1)
    positions = [0, 0]
    for chunk in split_into_chunks(np.array_split(audio, 50), [0, 1]):
        assert chunk.start_position == positions[chunk.channel] == min(positions)
        assert 0 < len(chunk.pcm) // 2 <= MAX_WINDOW_SAMPLES
        positions[chunk.channel] += len(chunk.pcm) // 2
        assert chunk.complete_position == min(positions)
    assert positions == [len(audio)] * 2
