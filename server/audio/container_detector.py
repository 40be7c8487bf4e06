"""Recognises an audio file that a live client sends in place of raw samples.

FFmpeg's probe and the file type libraries identify MP3 and AAC by as little as two bytes, with
which quiet PCM and G.711 often begin. Each test here requires at least five.
"""

import re
import struct
from collections.abc import Callable

SIGNATURES = {
    "WebM": rb"\x1a\x45\xdf\xa3.{,48}(?:webm|matroska)",
    "Ogg": rb"OggS\0[\0-\7]",
    "WAV": rb"(?:RIFF|RIFX|RF64).{4}WAVE",
    "FLAC": rb"fLaC[\0\x80]\0\0\x22",
    "MP4": rb"\0\0..(?:ftyp|styp|moof)",
    "MP3": rb"ID3[\2-\4]\0.[\0-\x7f]{4}",
    "AIFF": rb"FORM.{4}AIF[FC]",
    "CAF": rb"caff\0\x01",
    "AU": rb"\.snd\0\0",
    "AMR": rb"#!AMR(?:-WB)?\n",
    "WMA": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
}
_SIGNATURE_PATTERN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), pattern) for name, pattern in SIGNATURES.items()),
    re.DOTALL,
)
MAX_SIGNATURE_BYTES = 64
WAV_FORMAT_TAGS = {"audio/pcm": (1, 16), "audio/pcma": (6, 8), "audio/pcmu": (7, 8)}  # and bits
_WAV_HEADER = struct.Struct("<12x4s4xHHI6xH")  # chunk id, format tag, channels, rate, sample bits

# MP3 and AAC streams may have no signature, and are recognised by consecutive frame headers.
MIN_FRAME_HEADERS = 4
FRAME_HEADER_BYTES = 6  # enough to compute the length of either type of frame
MAX_PREFIX_BYTES = 4608  # holds MIN_FRAME_HEADERS of the longest MP3 frames
_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # Layer III of MPEG-2.5, -2 and -1
_AAC_SYNC = re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
_MPEG1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MPEG1_SAMPLE_RATES = (44100, 48000, 32000, 0)
_MPEG_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # by the version field


class ContainerDetector:
    """Inspects the first bytes of a stream of `media_type` audio at `sample_rate` Hz.

    A WAV file that holds exactly that format is accepted, because only its header is misread.
    """

    def __init__(self, media_type: str, sample_rate: int) -> None:
        format_tag, sample_bits = WAV_FORMAT_TAGS[media_type]
        self._accepted_wav_header = (b"fmt ", format_tag, 1, sample_rate, sample_bits)
        self._prefix: bytes | None = b""  # None once the stream is known to be raw samples

    def reset(self) -> None:
        """Inspect the next bytes as the start of a stream."""
        self._prefix = b""

    def detect_container(self, data: bytes) -> str | None:
        """Return the name of the format that the next frame, `data`, reveals, and then reset."""
        if self._prefix is None:
            return None
        prefix = self._prefix + data[:MAX_PREFIX_BYTES]
        if name := self._identify_prefix(prefix):
            self.reset()
            return name
        has_sync = _MP3_SYNC.match(prefix) or _AAC_SYNC.match(prefix)
        required_bytes = MAX_PREFIX_BYTES if has_sync else MAX_SIGNATURE_BYTES
        self._prefix = prefix if len(prefix) < required_bytes else None
        return None

    def _identify_prefix(self, prefix: bytes) -> str | None:
        if match := _SIGNATURE_PATTERN.match(prefix):
            is_accepted = match.lastgroup == "WAV" and self._may_be_accepted_wav(prefix)
            return None if is_accepted else match.lastgroup
        if _MP3_SYNC.match(prefix) and _has_frame_headers(prefix, _get_mp3_frame_bytes):
            return "MP3"
        if _AAC_SYNC.match(prefix) and _has_frame_headers(prefix, _get_aac_frame_bytes):
            return "AAC"
        return None

    def _may_be_accepted_wav(self, prefix: bytes) -> bool:
        is_incomplete = len(prefix) < _WAV_HEADER.size
        return is_incomplete or _WAV_HEADER.unpack_from(prefix) == self._accepted_wav_header


def _has_frame_headers(data: bytes, get_frame_bytes: Callable[[bytes], int]) -> bool:
    """Return whether `data` starts with MIN_FRAME_HEADERS frames that have the same sync word."""
    offset = 0
    for _ in range(MIN_FRAME_HEADERS):
        header = data[offset : offset + FRAME_HEADER_BYTES]
        if len(header) < FRAME_HEADER_BYTES or header[:2] != data[:2]:
            return False
        frame_bytes = get_frame_bytes(header)
        # A periodic signal also repeats its first bytes inside the supposed frame.
        if frame_bytes <= FRAME_HEADER_BYTES or header in data[offset + 1 : offset + frame_bytes]:
            return False
        offset += frame_bytes
    return True


def _get_mp3_frame_bytes(header: bytes) -> int:
    """Return the length of a Layer III frame, which is at most 1 if `header` is invalid."""
    rate_divisor = _MPEG_RATE_DIVISORS[header[1] >> 3 & 3]
    frame_samples, kilobits = (
        (1152, _MPEG1_KILOBITS) if rate_divisor == 1 else (576, _MPEG2_KILOBITS)
    )
    bytes_per_second = kilobits[header[2] >> 4] * 1000 // 8
    sample_rate = _MPEG1_SAMPLE_RATES[header[2] >> 2 & 3] // rate_divisor
    padding_bytes = header[2] >> 1 & 1
    return frame_samples * bytes_per_second // sample_rate + padding_bytes if sample_rate else 0


def _get_aac_frame_bytes(header: bytes) -> int:
    """Return the 13-bit length field of an ADTS `header`."""
    return int.from_bytes(header[3:6]) >> 5 & 0x1FFF
