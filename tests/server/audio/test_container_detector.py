import numpy as np
import pytest

from server.audio.container_detector import MAX_PREFIX_BYTES, ContainerDetector
from tests.support.clients import encode_audio, encode_wav
from tests.support.data import load_test_clips

ID3_HEADER_BYTES = 10


@pytest.fixture(scope="module")
def samples():
    return load_test_clips()[3].samples[:24_000]


def detect_first_container(content, frame_bytes=10**6, media_type="audio/pcm", sample_rate=24_000):
    detector = ContainerDetector(media_type, sample_rate)
    frames = (content[start : start + frame_bytes] for start in range(0, len(content), frame_bytes))
    return next(filter(None, map(detector.detect_container, frames)), None)


@pytest.mark.parametrize(
    ("container", "codec", "expected"),
    [
        ("webm", "libopus", "WebM"),
        ("matroska", "flac", "WebM"),
        ("ogg", "libopus", "Ogg"),
        ("wav", "pcm_s16le", "WAV"),
        ("flac", "flac", "FLAC"),
        ("mp4", "aac", "MP4"),
        ("mp3", "libmp3lame", "MP3"),
        ("adts", "aac", "AAC"),
        ("aiff", "pcm_s16be", "AIFF"),
        ("caf", "pcm_s16le", "CAF"),
        ("au", "pcm_s16be", "AU"),
        ("asf", "pcm_s16le", "WMA"),
    ],
)
def test_file_is_identified_for_any_frame_size(samples, container, codec, expected):
    content = encode_audio(samples, container, codec)
    assert {detect_first_container(content, size) for size in (1, 640, 10**6)} == {expected}


@pytest.mark.parametrize("rate", [8000, 22_050, 44_100])
def test_mp3_without_id3_tag_is_identified(samples, rate):
    content = encode_audio(samples, "mp3", "libmp3lame", rate)
    content = content[content.index(b"\xff", ID3_HEADER_BYTES) :]
    assert detect_first_container(content, 640) == "MP3"


@pytest.mark.parametrize("frame_bytes", [1, 640])
def test_wav_is_accepted_only_in_session_format(samples, frame_bytes):
    mono, stereo = samples, np.stack([samples, samples], axis=1)
    files = [encode_wav(mono, 24_000), encode_wav(mono, 16_000), encode_wav(stereo, 24_000)]
    names = [detect_first_container(file.getvalue(), frame_bytes) for file in files]
    assert names == [None, "WAV", "WAV"]


@pytest.mark.parametrize("codec", ["s16le", "mulaw", "alaw"])
def test_raw_speech_is_accepted_from_every_offset_that_resembles_a_sync_word(codec):
    speech = np.concatenate([clip.samples for clip in load_test_clips()[10:13]])
    samples = np.concatenate([speech, speech // 30, speech // 1000])
    content = encode_audio(samples, codec, f"pcm_{codec}", rate=8000, layout="mono")
    data = np.frombuffer(content, np.uint8)
    offsets = np.flatnonzero((data[:-1] == 0xFF) & (data[1:] >= 0xE2) & (data[1:] <= 0xFB))
    assert len(offsets) > 100
    for offset in offsets:
        assert detect_first_container(content[offset : offset + MAX_PREFIX_BYTES]) is None


@pytest.mark.parametrize("period", [b"\xff\xfb\x94\x00", b"\xff\xf1\x00\x00\x08\x00\x00\x00"])
def test_periodic_signal_that_repeats_a_valid_frame_header_is_accepted(period):
    assert detect_first_container(period * MAX_PREFIX_BYTES) is None
