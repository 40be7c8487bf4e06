"""Unusual and corrupt file layouts. Each must yield every word, at its playback time."""

import io
import struct
from dataclasses import dataclass

import av
import numpy as np
import pytest

from models.types import SAMPLE_BYTES, SAMPLE_RATE
from server.audio.files import decode_file_chunks
from tests.support.clients import encode_audio, encode_wav
from tests.support.data import load_test_clips, make_silence, normalize_words

MODEL_NAMES = ["nemotron-en", "nemotron-3.5", "qwen3-asr"]
PAUSE_SECONDS = 3
TRACK_SAMPLE_RATE = 48_000


@dataclass(kw_only=True)
class Recording:
    first: np.ndarray  # the first clip, followed by PAUSE_SECONDS of silence
    second: np.ndarray

    @property
    def samples(self):
        return np.append(self.first, self.second)

    @property
    def silence(self):
        return np.zeros_like(self.samples)

    @property
    def second_start_seconds(self):
        return len(self.first) / SAMPLE_RATE


def mux_matroska(*tracks):
    """Return a file of MP2 tracks. Each track is (language, {start in seconds: samples})."""
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as output:
        streams = [output.add_stream("mp2", rate=TRACK_SAMPLE_RATE, layout="mono") for _ in tracks]
        packets = []
        for stream, (language, segments) in zip(streams, tracks):
            stream.metadata["language"] = language
            for start_seconds, samples in segments.items():
                encoded = encode_audio(samples, "nut", "mp2", TRACK_SAMPLE_RATE, "mono")
                with av.open(io.BytesIO(encoded)) as source:
                    for packet in list(source.demux())[:-1]:
                        packet.pts = packet.dts = packet.pts + int(start_seconds / packet.time_base)
                        packets.append((packet, stream))
        for packet, stream in sorted(packets, key=lambda entry: entry[0].pts):
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def encode_float_wav(samples):
    header = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, SAMPLE_RATE, 4 * SAMPLE_RATE, 4, 32)
    data = samples.astype("<f4").tobytes()
    return b"RIFF\0\0\0\0WAVE" + header + b"data" + struct.pack("<I", len(data)) + data


def encode_channels(*channels, format="WAV"):
    return encode_wav(np.stack(channels, 1), format=format).getvalue()


def encode_wav_with_data_size(samples, declared_bytes):
    wav = encode_wav(samples).getvalue()
    return wav[:40] + struct.pack("<I", declared_bytes) + wav[44:]


def corrupt_middle(data):
    """Replace the middle 10% of `data` with random bytes."""
    start, stop = int(0.45 * len(data)), int(0.55 * len(data))
    return data[:start] + np.random.default_rng(0).bytes(stop - start) + data[stop:]


def encode_concatenated(audio, container, codec, rates=(48_000, 48_000)):
    """Return a stereo file of the first clip, followed by a mono file of the second."""
    first_file = encode_audio(audio.first, container, codec, rates[0])
    return first_file + encode_audio(audio.second, container, codec, rates[1], "mono")


# Each function encodes a Recording.
LAYOUTS = {
    "inverted polarity": lambda audio: encode_channels(audio.samples, -audio.samples),
    "inverted polarity, compressed": lambda audio: encode_channels(
        audio.samples, -audio.samples, format="OGG"
    ),
    "one speaker per channel": lambda audio: encode_channels(
        np.append(audio.first, 0 * audio.second), np.append(0 * audio.first, audio.second)
    ),
    "speech only in the LFE channel": lambda audio: encode_channels(
        *[audio.silence] * 3, audio.samples, *[audio.silence] * 2
    ),
    "speech in one of 12 channels": lambda audio: encode_channels(
        *[audio.silence] * 10, audio.samples, audio.silence
    ),
    "floats on the int16 scale": lambda audio: encode_float_wav(audio.samples),
    "floats at -80 dB": lambda audio: encode_float_wav(audio.samples / 32768e4),
    "WAV data size of zero": lambda audio: encode_wav_with_data_size(audio.samples, 0),
    "WAV data size too small": lambda audio: encode_wav_with_data_size(audio.samples, 20_002),
    "ID3 chunk after the samples": lambda audio: (
        encode_wav(audio.samples).getvalue() + b"id3 \0\0\4\0" + bytes(1 << 18)
    ),
    "concatenated WAVs": lambda audio: (
        encode_wav(audio.first).getvalue() + encode_wav(audio.second).getvalue()
    ),
    "concatenated MP3s with different rates": lambda audio: encode_concatenated(
        audio, "mp3", "libmp3lame", rates=(44_100, 24_000)
    ),
    "concatenated MP4s": lambda audio: encode_concatenated(audio, "mp4", "aac"),
    "concatenated FLACs with different rates": lambda audio: encode_concatenated(
        audio, "flac", "flac", rates=(48_000, 16_000)
    ),
    "chained Ogg": lambda audio: encode_concatenated(audio, "ogg", "libopus"),
    "MPEG-TS with a clock reset": lambda audio: encode_concatenated(audio, "mpegts", "aac"),
    "MPEG-TS starting inside a packet": lambda audio: (
        bytes(77) + encode_audio(audio.samples, "mpegts", "mp2")
    ),
    "MPEG-TS with corrupt packets": lambda audio: corrupt_middle(
        encode_audio(audio.samples, "mpegts", "mp2")
    ),
    "MP4 with corrupt packets": lambda audio: corrupt_middle(
        encode_audio(audio.samples, "mov", "ac3")
    ),
    "no packets during the pause": lambda audio: mux_matroska(
        (
            "und",
            {
                0: audio.first[: -PAUSE_SECONDS * SAMPLE_RATE],
                audio.second_start_seconds: audio.second,
            },
        )
    ),
    "one speaker per track": lambda audio: mux_matroska(
        ("und", {0: audio.first}), ("und", {audio.second_start_seconds: audio.second})
    ),
    "dub on the second track": lambda audio: mux_matroska(
        ("eng", {0: audio.samples}), ("deu", {0: np.append(audio.second, audio.first)})
    ),
    "silent first track": lambda audio: mux_matroska(
        ("eng", {0: audio.silence}), ("deu", {0: audio.samples})
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_upload_in_any_layout_yields_every_word_at_playback_time(server, layout):
    first_clip, second_clip = load_test_clips()[2:4]
    audio = Recording(
        first=np.append(first_clip.samples, make_silence(PAUSE_SECONDS)),
        second=np.append(second_clip.samples, make_silence(0.5)),
    )
    fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    body = server.post(LAYOUTS[layout](audio), model="nemotron-en", **fields).json()

    expected_words = normalize_words(f"{first_clip.text} {second_clip.text}")
    assert normalize_words(body.get("text", str(body))) == expected_words
    _, expected_start, expected_end = second_clip.entry["words"][-1]
    actual_start = body["words"][-1]["start"] - audio.second_start_seconds
    assert expected_start <= actual_start <= expected_end + 0.3
    assert body["duration"] == pytest.approx(len(audio.samples) / SAMPLE_RATE, abs=0.3)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_upload_without_speech_yields_empty_text(server, model):
    noise = np.random.default_rng(0).normal(0, 1, 6 * SAMPLE_RATE)
    time = np.arange(6 * SAMPLE_RATE) / SAMPLE_RATE
    pulsed_tones = [
        np.where(time % 1 < 0.5, 8000 * np.sin(2 * np.pi * frequency * time), 0)
        for frequency in (440, 1000)
    ]
    noises = [0 * noise, noise * 3, noise * 1000, noise * 8000, noise[:160] * 100]
    for samples in [*noises, *pulsed_tones]:
        for fields in ({}, {"language": "en", "prompt": "tango", "keywords[]": "zulu"}):
            response = server.post(encode_wav(samples.astype(np.int16)), model=model, **fields)
            assert response.json()["text"] == ""


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_upload_with_very_quiet_speech_yields_every_word(server, model):
    clip = load_test_clips()[4]
    response = server.post(encode_wav(clip.samples // 200), model=model)
    assert normalize_words(response.json()["text"]) == normalize_words(clip.text)


def concatenate_without_pauses(clips):
    """Return the samples without each clip's leading silence, and each word's (start, end) in s."""
    parts, word_spans = [], []
    for clip in clips:
        _, speech_start, _ = clip.entry["words"][0]
        offset = sum(map(len, parts)) / SAMPLE_RATE - speech_start
        word_spans += [(offset + start, offset + end) for _, start, end in clip.entry["words"]]
        parts.append(clip.samples[int(speech_start * SAMPLE_RATE) :])
    return np.concatenate(parts), word_spans


def test_decode_file_chunks_splits_continuous_speech_between_words():
    clips = [clip for clip in load_test_clips()[:8] if clip.text.count(".") == 1] * 12
    samples, word_spans = concatenate_without_pauses(clips)
    samples += np.random.default_rng(0).normal(0, 60, len(samples)).astype(np.int16)
    chunks = decode_file_chunks(encode_wav(samples), max_seconds=1000)
    split_times = np.cumsum([len(chunk) / SAMPLE_BYTES / SAMPLE_RATE for chunk in chunks])[:-1]
    assert len(split_times) >= 6
    for split_time in split_times:
        assert not any(start + 0.05 < split_time < end - 0.05 for start, end in word_spans)
