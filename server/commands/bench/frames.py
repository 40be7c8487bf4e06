"""Encodes clips as the websocket messages of a live stream."""

import base64

import numpy as np
import soxr

from models.types import SAMPLE_RATE
from server.audio.live import G711_SAMPLE_RATE, get_g711_table
from server.commands.bench.clips import Clip
from server.commands.bench.config import BenchmarkConfig

OPENAI_SAMPLE_RATE = 24_000
VAD_SILENCE_SECONDS = 1  # after each clip, so that server VAD ends the turn
_APPEND_EVENT_TEMPLATE = b'{"type":"input_audio_buffer.append","audio":"%s"}'


def get_sample_rate(config: BenchmarkConfig) -> int:
    if config.use_g711:
        return G711_SAMPLE_RATE
    return SAMPLE_RATE if config.use_binary_frames else OPENAI_SAMPLE_RATE


def encode_frames(config: BenchmarkConfig, clip: Clip) -> list[bytes]:
    """Return one message for each `config.frame_ms` of `clip`, padding the last with silence."""
    sample_rate = get_sample_rate(config)
    samples = np.frombuffer(clip.pcm, np.int16)
    if sample_rate != SAMPLE_RATE:
        samples = soxr.resample(samples, SAMPLE_RATE, sample_rate)
    if config.use_server_vad:
        samples = np.pad(samples, (0, sample_rate * VAD_SILENCE_SECONDS))
    frame_samples = sample_rate * config.frame_ms // 1000
    samples = np.pad(samples, (0, -len(samples) % frame_samples))
    frames = (_encode_mu_law(samples) if config.use_g711 else samples).reshape(-1, frame_samples)
    if config.use_binary_frames:
        return [frame.tobytes() for frame in frames]
    return [_APPEND_EVENT_TEMPLATE % base64.b64encode(frame.tobytes()) for frame in frames]


def _encode_mu_law(samples: np.ndarray) -> np.ndarray:
    """Map each int16 sample to the uint8 code of the nearest G.711 level."""
    levels = get_g711_table("audio/pcmu").astype(int)
    sorted_codes = levels.argsort().astype(np.uint8)
    midpoints = (levels[sorted_codes[1:]] + levels[sorted_codes[:-1]]) / 2
    return sorted_codes[midpoints.searchsorted(samples)]
