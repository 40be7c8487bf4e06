"""Generates and caches the benchmarks' checkpoints and audio, and prints their paths.

KEEL_TEST_DATA=... python -m benchmarks.inputs nemotron-en 15s 120s
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from models.types import SAMPLE_RATE
from tests.support.clients import encode_audio
from tests.support.data import FIXTURES_DIRECTORY, get_external_data_path, load_test_clips


class Encoding(NamedTuple):
    container: str
    codec: str
    sample_rate: int


CACHE_DIRECTORY = Path(tempfile.gettempdir()) / "keel-benchmarks"
MANIFEST_NAME = "manifest.jsonl"
GAP_SECONDS = 0.75  # of silence between the clips of a file
MAX_PADDING_SECONDS = 0.5  # trailing silence would inflate the measured throughput
ENCODINGS = {
    "mp3": Encoding(container="mp3", codec="libmp3lame", sample_rate=44_100),
    "opus": Encoding(container="ogg", codec="libopus", sample_rate=48_000),
}
WHISPER_TURBO_CONFIG = {
    "d_model": 1280,
    "num_mel_bins": 128,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "decoder_layers": 4,
    "decoder_attention_heads": 20,
    "decoder_ffn_dim": 5120,
}


def prepare_input(name):
    """Return the directory of the checkpoint `name`, or the manifest of the audio set `name`."""
    if name == "clips":
        return FIXTURES_DIRECTORY / name / MANIFEST_NAME
    if name == "speech":
        return get_external_data_path(name) / MANIFEST_NAME
    directory = CACHE_DIRECTORY / name
    if not directory.exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        staging_directory = Path(tempfile.mkdtemp(dir=CACHE_DIRECTORY))
        generate_input(name, staging_directory)
        staging_directory.rename(directory)
    manifest = directory / MANIFEST_NAME
    return manifest if manifest.exists() else directory


def generate_input(name, directory):
    """`name` is `turbo`, `turns`, an encoding, a duration such as `15s`, or a test checkpoint."""
    if name == "turbo":
        from tests.support.checkpoints import make_random_whisper

        source = os.environ.get("KEEL_TEST_WHISPER", "openai/whisper-base")
        make_random_whisper(directory, source, "cuda", half=True, **WHISPER_TURBO_CONFIG)
    elif name == "turns":
        clips = [clip for clip in load_test_clips() if 1 <= clip.entry["seconds"] <= 8]
        write_audio_set(directory, [[clip] for clip in clips])
    elif name in ENCODINGS:
        write_audio_set(directory, sample_clip_sequences(120, count=2), 120, ENCODINGS[name])
    elif name.removesuffix("s").isdigit():
        seconds = int(name.removesuffix("s"))
        sequences = sample_clip_sequences(seconds, count=8 if seconds < 600 else 1)
        write_audio_set(directory, sequences, seconds)
    else:
        command = [sys.executable, get_external_data_path("checkpoints/widen.py"), name, directory]
        subprocess.run(command, check=True, stdout=sys.stderr)


def sample_clip_sequences(duration_seconds, count):
    """Return `count` random clip lists that fill `duration_seconds` within MAX_PADDING_SECONDS."""
    clips, sequences, rng = load_test_clips(), [], random.Random(0)
    while len(sequences) < count:
        sequence, remaining_seconds = [], duration_seconds + GAP_SECONDS
        while candidates := [
            clip for clip in clips if clip.entry["seconds"] + GAP_SECONDS <= remaining_seconds
        ]:
            sequence.append(rng.choice(candidates))
            remaining_seconds -= sequence[-1].entry["seconds"] + GAP_SECONDS
        if remaining_seconds < MAX_PADDING_SECONDS:
            sequences.append(sequence)
    return sequences


def write_audio_set(directory, sequences, duration_seconds=None, encoding=None):
    """Write one file for each list of clips in `sequences`, and a manifest. The default is WAV."""
    gap_samples, lines = int(GAP_SECONDS * SAMPLE_RATE), []
    for index, sequence in enumerate(sequences):
        samples = np.concatenate([np.pad(clip.samples, (0, gap_samples)) for clip in sequence])
        samples = samples[: duration_seconds * SAMPLE_RATE if duration_seconds else -gap_samples]
        path = directory / f"{index}.{encoding.container if encoding else 'wav'}"
        if encoding:
            path.write_bytes(encode_audio(samples, *encoding))
        else:
            soundfile.write(path, samples, SAMPLE_RATE)
        texts = {key: " ".join(clip.entry[key] for clip in sequence) for key in ("text", "text_zh")}
        lines.append(json.dumps({"audio": path.name, **texts}) + "\n")
    (directory / MANIFEST_NAME).write_text("".join(lines))


if __name__ == "__main__":
    print(*map(prepare_input, sys.argv[1:]), sep="\n")
