import gc
import io
import math
import typing

import numpy as np
import psutil
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from models.types import MAX_WINDOW_SAMPLES, SAMPLE_BYTES, SAMPLE_RATE
from server.audio.container import AudioDecodeError
from server.audio.files import decode_file_chunks
from server.audio.live import MIN_DECODE_MS, InputSampleRate, LiveDecoder
from tests.support.clients import encode_wav
from tests.support.data import make_synthetic_audio

INPUT_RATES = typing.get_args(InputSampleRate)
TONE_AMPLITUDE = 20_000


def make_tone_pcm(frequency, sample_rate):
    """Return 1 s of a sine wave as 16-bit PCM."""
    phase = 2 * np.pi * frequency * np.arange(sample_rate) / sample_rate
    return np.rint(TONE_AMPLITUDE * np.sin(phase)).astype("<i2").tobytes()


def measure_resampled_tone(frequency, input_rate):
    """Return the output levels at `frequency` and at all other frequencies, in dB of the input."""
    pcm = LiveDecoder("audio/pcm", input_rate).decode(make_tone_pcm(frequency, input_rate))
    steady_state = np.frombuffer(pcm, np.int16)[SAMPLE_RATE // 2 :]  # 0.5 s, so a bin is 2 Hz
    spectrum = np.abs(np.fft.rfft(steady_state)) / (SAMPLE_RATE / 4) / TONE_AMPLITUDE
    is_tone_bin = np.arange(len(spectrum)) == frequency // 2
    return [
        20 * np.log10(np.linalg.norm(bins) + 1e-9)
        for bins in (spectrum[is_tone_bin], spectrum[~is_tone_bin])
    ]


@pytest.mark.parametrize("input_rate", INPUT_RATES)
def test_live_decoder_has_flat_passband_and_no_aliasing(input_rate):
    passband_edge = int(0.21 * min(input_rate, SAMPLE_RATE)) * 2
    for frequency in (200, passband_edge):
        tone_db, distortion_db = measure_resampled_tone(frequency, input_rate)
        assert abs(tone_db) < 0.1
        assert distortion_db < -65
    if input_rate > SAMPLE_RATE:
        _, aliasing_db = measure_resampled_tone(8600, input_rate)
        assert aliasing_db < -65


@given(st.sampled_from(INPUT_RATES), st.lists(st.integers(1, 3000), min_size=1, max_size=20))
def test_live_decoder_output_is_unbuffered_and_independent_of_frame_sizes(input_rate, frame_sizes):
    pcm = make_synthetic_audio(30_000).tobytes()
    decoder = LiveDecoder("audio/pcm", input_rate)
    output = b""
    sent_bytes = 0
    for frame_bytes in frame_sizes:
        output += decoder.decode(pcm[sent_bytes : sent_bytes + frame_bytes])
        if frame_bytes * 1000 < MIN_DECODE_MS * decoder.bytes_per_second:
            output += decoder.flush()
        sent_bytes += frame_bytes
        expected_samples = math.ceil(sent_bytes // SAMPLE_BYTES * SAMPLE_RATE / input_rate)
        assert len(output) // SAMPLE_BYTES == expected_samples
    reference = LiveDecoder("audio/pcm", input_rate)
    assert output == reference.decode(pcm[:sent_bytes]) + reference.flush()


@pytest.mark.parametrize(
    ("media_type", "subtype"), [("audio/pcmu", "ULAW"), ("audio/pcma", "ALAW")]
)
def test_live_decoder_g711_matches_libsndfile(media_type, subtype, tmp_path):
    encoded = bytes(range(256)) * 4
    (tmp_path / "raw").write_bytes(encoded)
    reference_samples, _ = soundfile.read(
        tmp_path / "raw", dtype="int16", format="RAW", subtype=subtype, samplerate=8000, channels=1
    )
    expected = LiveDecoder("audio/pcm", 8000).decode(reference_samples.tobytes())
    assert LiveDecoder(media_type, 8000).decode(encoded) == expected


def test_decode_file_chunks_accepts_metadata_that_is_not_utf8():
    samples = make_synthetic_audio(9000)
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", SAMPLE_RATE, 1, format="WAV") as writer:
        writer.title = "cafe au lait"
        writer.write(samples)
    latin1_wav = file.getvalue().replace(b"cafe", "café".encode("latin-1"))
    assert latin1_wav != file.getvalue()
    assert list(decode_file_chunks(io.BytesIO(latin1_wav), max_seconds=1)) == [samples.tobytes()]


@pytest.mark.parametrize(
    "sample_count", [9000, MAX_WINDOW_SAMPLES, MAX_WINDOW_SAMPLES + 1, 4 * MAX_WINDOW_SAMPLES + 77]
)
def test_decode_file_chunks_yields_every_sample_once_within_window_limit(sample_count):
    samples = make_synthetic_audio(sample_count)
    chunks = list(decode_file_chunks(encode_wav(samples), max_seconds=1000))
    assert b"".join(chunks) == samples.tobytes()
    assert max(map(len, chunks)) <= SAMPLE_BYTES * MAX_WINDOW_SAMPLES


def test_decode_file_chunks_rejects_file_longer_than_max_seconds():
    file = encode_wav(make_synthetic_audio(3 * SAMPLE_RATE))
    with pytest.raises(AudioDecodeError, match="limit of 2 s"):
        list(decode_file_chunks(file, max_seconds=2))


def test_decode_file_chunks_bounds_memory_at_very_low_sample_rate():
    file = io.BytesIO()
    soundfile.write(file, make_synthetic_audio(20_000), 5, format="FLAC")
    gc.collect()
    initial_rss = psutil.Process().memory_info().rss
    chunks = decode_file_chunks(file, max_seconds=5000)
    assert next(chunks)
    assert psutil.Process().memory_info().rss - initial_rss < 30 << 20


def test_decode_file_chunks_rejects_playlist_that_names_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encode_wav(make_synthetic_audio(SAMPLE_RATE)).getvalue())
    playlist = io.BytesIO(b"ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(AudioDecodeError):
        list(decode_file_chunks(playlist, max_seconds=10))
