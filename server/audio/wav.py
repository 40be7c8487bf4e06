"""Inspection of the chunks of a WAV file, for the faults that FFmpeg does not report."""

import struct
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from server.audio.file_slice import FileSlice

RIFF_HEADER_BYTES = 12
CHUNK_HEADER = struct.Struct("<4sI")  # chunk id, payload size in bytes
# Codec, channels, sample rate, bytes per second, bytes per frame, bits per sample.
FORMAT_CHUNK = struct.Struct("<HHIIHH")
UNCOMPRESSED_CODECS = (1, 3, 6, 7, 0xFFFE)  # integer, float, A-law, mu-law, extensible
MAX_CHUNKS = 100
ID3_HEADER_BYTES = 10
HEADER_SEARCH_BYTES = 128


class _Chunk(NamedTuple):
    chunk_id: bytes
    payload_offset: int
    end_offset: int


def has_audio_after_data_chunk(wav: FileSlice) -> bool:
    """Return whether samples follow the declared end of the data, as after a recorder's crash."""
    for chunk in _read_chunks(wav):
        if chunk.chunk_id == b"data":
            next_id = wav.read_at(chunk.end_offset, 4)
            is_metadata = _is_chunk_id(next_id) or next_id.startswith((b"ID3", b"TAG"))
            return bool(next_id) and not is_metadata
    return False


def has_consistent_format(wav: FileSlice) -> bool:
    """Return whether the redundant fields of the format chunk agree."""
    for chunk in _read_chunks(wav):
        fields = wav.read_at(chunk.payload_offset, FORMAT_CHUNK.size)
        if chunk.chunk_id == b"fmt " and len(fields) == FORMAT_CHUNK.size:
            codec, channels, rate, byte_rate, frame_bytes, bits = FORMAT_CHUNK.unpack(fields)
            return codec not in UNCOMPRESSED_CODECS or (
                byte_rate == rate * frame_bytes and frame_bytes == channels * -(-bits // 8)
            )
    return False


def find_trailing_bytes(wav: FileSlice) -> int | None:
    """Return the offset after a complete RIFF chunk and its tags, or None if it is unknown."""
    _, riff_bytes = CHUNK_HEADER.unpack(wav.read_at(0, CHUNK_HEADER.size))
    offset = CHUNK_HEADER.size + riff_bytes + riff_bytes % 2
    chunks = list(_read_chunks(wav))
    if not any(
        chunk.chunk_id == b"data" and chunk.payload_offset < chunk.end_offset <= offset
        for chunk in chunks
    ):
        return None
    for chunk in chunks:  # taggers append chunks without updating the RIFF size
        is_next = chunk.payload_offset == offset + CHUNK_HEADER.size
        is_valid = _is_chunk_id(chunk.chunk_id) and chunk.end_offset <= wav.size + 1
        if is_next and is_valid and chunk.chunk_id != b"RIFF":
            offset = chunk.end_offset
    tag_header = wav.read_at(offset, ID3_HEADER_BYTES)
    if tag_header.startswith(b"ID3"):  # its size has 7 bits in each byte
        offset += ID3_HEADER_BYTES + reduce(lambda size, byte: size << 7 | byte, tag_header[6:], 0)
    return None if tag_header.startswith(b"APETAGEX") else offset


def has_header_remains(wav: FileSlice, offset: int) -> bool:
    """Return whether any identifier of a WAV header is near `offset`."""
    data = wav.read_at(offset, HEADER_SEARCH_BYTES)
    return any(identifier in data for identifier in (b"RIFF", b"WAVE", b"fmt ", b"data"))


def _read_chunks(wav: FileSlice) -> Iterator[_Chunk]:
    offset = RIFF_HEADER_BYTES
    for _ in range(MAX_CHUNKS):
        header = wav.read_at(offset, CHUNK_HEADER.size)
        if len(header) < CHUNK_HEADER.size:
            return
        chunk_id, payload_bytes = CHUNK_HEADER.unpack(header)
        payload_offset = offset + CHUNK_HEADER.size
        offset = payload_offset + payload_bytes + payload_bytes % 2
        yield _Chunk(chunk_id, payload_offset, offset)


def _is_chunk_id(data: bytes) -> bool:
    return data.strip(b" _").isalnum()
