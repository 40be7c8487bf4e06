"""Damaged files. Each must keep its audio at the original times, or be rejected with the cause."""

import io
import struct
from functools import cache

import av
import numpy as np
import pytest

from models.types import SAMPLE_RATE
from server.audio import concatenation, track
from server.audio.container import AudioDecodeError
from server.audio.files import decode_file_chunks
from tests.support.clients import encode_audio, encode_wav

PART_SECONDS = 4
CODECS = {
    "wav": "pcm_s16le",
    "aiff": "pcm_s16be",
    "flac": "flac",
    "ogg": "libopus",
    "webm": "libopus",
    "mp4": "aac",
    "mp3": "libmp3lame",
    "ac3": "ac3",
}
ID3_TAG = b"ID3\4\0\0\0\4\0\0" + bytes(range(1, 129)) * 512  # 64 KiB, as with cover art


def make_tones(first_second, seconds):
    """Return int16 audio in which second `n` is a tone of 100 * (n + 3) Hz."""
    frequencies = 100 * np.arange(first_second + 3, first_second + seconds + 3).repeat(SAMPLE_RATE)
    tones = 8000 * np.sin(2 * np.pi * frequencies * np.arange(len(frequencies)) / SAMPLE_RATE)
    return (tones + np.random.default_rng(0).normal(0, 300, len(tones))).astype(np.int16)


@cache
def encode_tones(container, first_second=0, seconds=3 * PART_SECONDS):
    samples = make_tones(first_second, seconds)
    return encode_audio(samples, container, CODECS[container], layout="mono")


def encode_parts(container):
    return [encode_tones(container, index * PART_SECONDS, PART_SECONDS) for index in range(3)]


def decode_tones(data):
    """Return the original second of the tone in each second of `data`, or None for silence."""
    samples = np.frombuffer(b"".join(decode_file_chunks(io.BytesIO(data), 100)), np.int16)
    centers = range(SAMPLE_RATE // 2, len(samples) - 1600, SAMPLE_RATE)
    spectra = [np.abs(np.fft.rfft(samples[center : center + 1600])) for center in centers]
    return [round(spectrum.argmax() / 10) - 3 if spectrum.any() else None for spectrum in spectra]


def overwrite(data, offset, replacement):
    return data[:offset] + replacement + data[offset + len(replacement) :]


def make_random_bytes(size):
    return np.random.default_rng(0).bytes(size)


@pytest.mark.parametrize("container", CODECS)
def test_decode_reads_every_concatenated_file(container):
    assert decode_tones(b"".join(encode_parts(container))) == list(range(12))


@pytest.mark.parametrize("container", ["wav", "flac", "ogg", "webm", "mp4"])
@pytest.mark.parametrize(
    ("offset", "size"), [(0, 4), (4, 4), (8, 4), (12, 4), (20, 2), (24, 2), (36, 4), (0, 200)]
)
def test_decode_with_damaged_middle_header_keeps_times_or_names_cause(container, offset, size):
    first, middle, last = encode_parts(container)
    try:
        seconds = decode_tones(first + overwrite(middle, offset, b"\x99" * size) + last)
    except AudioDecodeError as error:
        seconds = None
        assert any(cause in str(error) for cause in ("damaged", "file 2 of the 3"))
    assert seconds in (None, list(range(12)))


def test_decode_rejects_wav_that_is_followed_by_another_format():
    with pytest.raises(AudioDecodeError, match="unknown header"):
        decode_tones(encode_tones("wav") + encode_tones("mp3"))


def test_decode_accepts_concatenation_that_ends_inside_a_header():
    first, middle, last = encode_parts("wav")
    assert decode_tones(first + middle + last[:30]) == list(range(8))


def test_decode_rejects_more_concatenated_files_than_the_limit(monkeypatch):
    monkeypatch.setattr(concatenation, "MAX_CONCATENATED_FILES", 2)
    with pytest.raises(AudioDecodeError, match="limit of 2 files"):
        decode_tones(b"".join(encode_parts("wav")))


def test_decode_reads_samples_after_the_sizes_of_an_interrupted_wav():
    wav = encode_wav(make_tones(0, 1)).getvalue() + make_tones(1, 2).tobytes()
    assert decode_tones(wav) == [0, 1, 2]


@pytest.mark.parametrize(
    ("container", "trailer"),
    [
        ("wav", ID3_TAG),
        ("wav", b"iXML" + struct.pack("<I", 1 << 16) + b"data" * (1 << 14)),
        ("mp3", ID3_TAG),
        ("mp3", b"APETAGEX" + make_random_bytes(1 << 16)),
        ("mp3", bytes(1 << 16)),
    ],
    ids=["WAV and ID3", "WAV and iXML", "MP3 and ID3", "MP3 and APE", "MP3 and zeros"],
)
def test_decode_ignores_tags_and_padding_after_the_audio(container, trailer):
    assert decode_tones(encode_tones(container) + trailer) == list(range(12))


def test_decode_inserts_no_silence_for_tags_between_concatenated_mp3s():
    assert decode_tones(ID3_TAG.join(encode_parts("mp3"))) == list(range(12))


@pytest.mark.parametrize("container", ["mp3", "ac3", "flac", "mp4"])
@pytest.mark.parametrize("make_bytes", [bytes, make_random_bytes])
def test_decode_keeps_times_after_hundreds_of_damaged_packets(container, make_bytes):
    data = encode_tones(container)
    seconds = decode_tones(overwrite(data, len(data) // 3, make_bytes(len(data) // 3)))
    assert (seconds[:3], seconds[5:7], seconds[9:]) == ([0, 1, 2], [None, None], [9, 10, 11])


@pytest.mark.parametrize("container", ["mp3", "ac3", "ogg", "webm", "mp4"])
def test_decode_rejects_track_whose_second_half_is_undecodable(container):
    data = encode_tones(container)
    end = data.rindex(b"moov") - 4 if container == "mp4" else len(data)
    with pytest.raises(AudioDecodeError, match=r"damaged: [56] s of audio can be decoded"):
        decode_tones(overwrite(data, end // 2, make_random_bytes(end - end // 2)))


@pytest.mark.parametrize("container", ["wav", "flac", "ogg", "webm", "mp3"])
def test_decode_accepts_truncated_file(container):
    data = encode_tones(container)
    assert decode_tones(data[: len(data) // 2])[:5] == list(range(5))


def test_read_packets_raises_after_max_consecutive_errors():
    class UnreadableContainer:
        def demux(self, stream):
            raise av.InvalidDataError(1, "Invalid data")

    with pytest.raises(AudioDecodeError, match="100 consecutive packets"):
        list(track._read_packets(UnreadableContainer(), stream=None))
