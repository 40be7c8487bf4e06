"""The splitting of an upload that consists of several files. FFmpeg would read only the first."""

import io
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO, NamedTuple

from server.audio import wav
from server.audio.container import AudioDecodeError
from server.audio.file_slice import FileSlice


class FileSignature(NamedTuple):
    offset: int  # from the start of the file
    magic: bytes  # long enough not to occur by chance in audio data


MP4_BRANDS = (b"isom", b"iso5", b"mp42", b"M4A ")
EBML_HEADER_STARTS = (b"\x9fB\x86\x81", b"\xa3B\x86\x81", b"\x01\0\0\0")  # its size, then a field
FILE_SIGNATURES = [
    FileSignature(offset=8, magic=b"WAVEfmt "),
    FileSignature(offset=8, magic=b"AIFFCOMM"),
    FileSignature(offset=0, magic=b"OggS\0\2" + bytes(8)),
    FileSignature(offset=0, magic=b"fLaC\0\0\0\x22"),
    FileSignature(offset=0, magic=b"caff\0\1\0\0desc"),
    FileSignature(offset=0, magic=bytes.fromhex("3026b2758e66cf11a6d9")),  # ASF, such as WMA
    *(FileSignature(offset=4, magic=b"ftyp" + brand) for brand in MP4_BRANDS),
    *(FileSignature(offset=0, magic=b"\x1aE\xdf\xa3" + start) for start in EBML_HEADER_STARTS),
]
MP4_INDEX_MAGIC = b"moov\0\0\0\x6cmvhd"  # occurs once in a file
SIGNATURE_HEADER_BYTES = 16
MIN_FILE_BYTES = 1024  # the signatures of the tracks in one Ogg file are closer together than this
MIN_TRAILING_BYTES = 4096  # fewer hold no word
MAX_CONCATENATED_FILES = 1000
SEARCH_BLOCK_BYTES = 1 << 20


def split_concatenated(file: BinaryIO) -> list[FileSlice]:
    """Return a slice for each file that was concatenated into `file`.

    Raises AudioDecodeError if there are too many, or if a header after the first is damaged.
    """
    upload = FileSlice(file, 0, file.seek(0, io.SEEK_END))
    starts = _find_file_starts(upload)
    parts = [FileSlice(file, start, stop) for start, stop in pairwise([*starts, upload.size])]
    for start, part in zip(starts, parts):
        offset = _find_damaged_header(part, is_only=len(parts) == 1, is_last=part is parts[-1])
        if offset is not None:
            raise AudioDecodeError(
                "The upload consists of several files, and one has a damaged or unknown header "
                f"near byte {start + offset}. Send the files separately."
            )
    return parts


def _find_file_starts(upload: FileSlice) -> list[int]:
    header = upload.read_at(0, SIGNATURE_HEADER_BYTES)
    starts = [0]
    for signature in FILE_SIGNATURES:
        if not header.startswith(signature.magic, signature.offset):
            continue
        for magic_offset in _find_offsets(upload, signature.magic):
            if magic_offset - signature.offset >= starts[-1] + MIN_FILE_BYTES:
                starts.append(magic_offset - signature.offset)
            if len(starts) > MAX_CONCATENATED_FILES:
                raise AudioDecodeError(
                    f"The upload consists of more than the limit of {MAX_CONCATENATED_FILES} files."
                )
    return starts


def _find_damaged_header(part: FileSlice, *, is_only: bool, is_last: bool) -> int | None:
    """Return the offset of a damaged header in `part`, whose audio FFmpeg would lose or misread."""
    header = part.read_at(0, SIGNATURE_HEADER_BYTES)
    if part.size < MIN_FILE_BYTES:
        return None
    if header[4:8] == b"ftyp":
        index_offsets = _find_offsets(part, MP4_INDEX_MAGIC)
        next(index_offsets, None)
        return next(index_offsets, None)
    if header[:4] != b"RIFF" or header[8:12] != b"WAVE":
        return None
    if not is_only and not wav.has_consistent_format(part):
        return 0
    offset = wav.find_trailing_bytes(part)
    if offset is None or part.size - offset < MIN_TRAILING_BYTES or part.is_zero_filled(offset):
        return None
    # At the end of an upload, bytes without any header are the samples of an interrupted recording.
    is_interrupted = is_last and wav.has_audio_after_data_chunk(part)
    return None if is_interrupted and not wav.has_header_remains(part, offset) else offset


def _find_offsets(file: FileSlice, magic: bytes) -> Iterator[int]:
    """Yield the offsets of `magic` in `file`, skipping MIN_FILE_BYTES after each match."""
    for block_start in range(0, file.size, SEARCH_BLOCK_BYTES):
        block = file.read_at(block_start, SEARCH_BLOCK_BYTES + len(magic) - 1)
        index = block.find(magic)
        while index >= 0:
            yield block_start + index
            index = block.find(magic, index + MIN_FILE_BYTES)
