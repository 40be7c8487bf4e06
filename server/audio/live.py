"""Decoding of live PCM and G.711 audio, which arrives in frames of any size."""

from functools import cache
from typing import Literal

import av
import numpy as np

from models.types import SAMPLE_BYTES, SAMPLE_RATE
from server.audio.resampler import Resampler

InputSampleRate = Literal[
    8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000
]
G711_CODECS = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}  # media type -> FFmpeg codec
G711_SAMPLE_RATE = 8000
MIN_DECODE_MS = 5  # shorter frames are merged, because each costs the resampler and the engine


@cache
def get_g711_table(media_type: str) -> np.ndarray:
    """Return the int16 sample for each of the 256 code bytes of one of `G711_CODECS`."""
    decoder = av.CodecContext.create(G711_CODECS[media_type], "r")
    assert isinstance(decoder, av.AudioCodecContext)
    decoder.sample_rate = G711_SAMPLE_RATE
    decoder.layout = av.AudioLayout("mono")
    return decoder.decode(av.Packet(bytes(range(256))))[0].to_ndarray()[0]


class LiveDecoder:
    """Converts one stream of mono audio at `sample_rate` Hz to 16-bit PCM at SAMPLE_RATE.

    `media_type` is a key of `G711_CODECS`, or "audio/pcm" for 16-bit little-endian PCM.
    """

    def __init__(self, media_type: str, sample_rate: int) -> None:
        is_g711 = media_type in G711_CODECS
        self._g711_table = get_g711_table(media_type) if is_g711 else None
        self._buffered_data = b""  # less than MIN_DECODE_MS, which may end inside a sample
        self._resample = bytes if sample_rate == SAMPLE_RATE else Resampler(sample_rate).resample
        self.bytes_per_second = sample_rate if is_g711 else SAMPLE_BYTES * sample_rate
        self._min_decode_bytes = self.bytes_per_second * MIN_DECODE_MS // 1000

    def decode(self, data: bytes) -> bytes:
        """Add the next frame, `data`, of any length. Return PCM once MIN_DECODE_MS are buffered."""
        self._buffered_data += data
        return self.flush() if len(self._buffered_data) >= self._min_decode_bytes else b""

    def flush(self) -> bytes:
        """Return the PCM for every whole sample that is buffered."""
        data = self._buffered_data
        if self._g711_table is not None:
            self._buffered_data = b""
            pcm = self._g711_table.take(np.frombuffer(data, np.uint8)).tobytes()
        else:
            aligned_bytes = len(data) - len(data) % SAMPLE_BYTES
            pcm, self._buffered_data = data[:aligned_bytes], data[aligned_bytes:]
        return pcm and self._resample(pcm)
