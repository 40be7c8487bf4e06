"""Opening of an upload with FFmpeg, and selection of its audio tracks."""

import math
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition

from server.audio.file_slice import FileSlice
from server.audio.wav import RIFF_HEADER_BYTES, has_audio_after_data_chunk

MAX_TRACKS = 16
SECONDARY_DISPOSITIONS = Disposition.comment | Disposition.visual_impaired | Disposition.dub
READ_BUFFER_BYTES = 1 << 17
MIN_WAV_PACKET_BYTES = 4096
MAX_WAV_PACKET_BYTES = 1 << 17


class AudioDecodeError(Exception):
    """The upload cannot be decoded, or exceeds a limit. The message is sent to the client."""


class TrackGroup(NamedTuple):
    """Tracks that play together. If there are several, each of them counts as one channel."""

    track_indices: list[int]
    channel_count: int
    center_index: int | None  # the channel that has the dialogue in a surround layout


def open_container(file: FileSlice) -> InputContainer:
    """Open `file` from its start, without changing its position, or raise AudioDecodeError."""
    header = file.read_at(0, RIFF_HEADER_BYTES)
    if not header:
        raise AudioDecodeError("The file is empty.")
    options = {"protocol_whitelist": "none"}  # a playlist must not open other files or URLs
    if header[8:] == b"WAVE":
        options |= _get_wav_options(file, is_riff=header[:4] == b"RIFF")
    try:
        return av.open(file.reopen(), "r", options=options, buffer_size=READ_BUFFER_BYTES)
    except av.FFmpegError:
        if header[4:8] == b"ftyp":
            message = "The file is an incomplete or damaged MP4: it has no index."
        else:
            message = "The file is not in a known audio format, or its start is damaged."
        raise AudioDecodeError(message) from None


def _get_wav_options(file: FileSlice, is_riff: bool) -> dict[str, str]:
    # FFmpeg probes the first PCM packet for embedded DTS, which is slow for a large packet, while
    # small packets each add Python overhead. This packet size minimises the sum of the two costs.
    packet_bytes = min(max(16 * math.isqrt(file.size), MIN_WAV_PACKET_BYTES), MAX_WAV_PACKET_BYTES)
    should_ignore_length = is_riff and has_audio_after_data_chunk(file)
    return {
        "max_probe_packets": "1",
        "max_size": str(packet_bytes),
        "ignore_length": "1" if should_ignore_length else "0",
    }


def group_tracks(file: FileSlice) -> list[TrackGroup]:
    """Return the groups of audio tracks, with the default group first.

    Tracks in the same language, such as the two sides of a call, form a group.
    Tracks in another language, and commentaries, form alternative groups.
    """
    groups: dict[tuple[str, bool], list[av.AudioStream]] = {}
    with open_container(file) as container:
        tracks = container.streams.audio
        if not tracks:
            raise AudioDecodeError("The file has no audio stream.")
        if len(tracks) > MAX_TRACKS:
            raise AudioDecodeError(
                f"The file has {len(tracks)} audio tracks; the limit is {MAX_TRACKS}."
            )
        for track in sorted(tracks, key=lambda track: Disposition.default not in track.disposition):
            is_secondary = bool(track.disposition & SECONDARY_DISPOSITIONS)
            groups.setdefault((track.language or "und", is_secondary), []).append(track)
        return [_describe_tracks(group) for group in groups.values()]


def _describe_tracks(tracks: list[av.AudioStream]) -> TrackGroup:
    track_indices = [track.index for track in tracks]
    codec_context = tracks[0].codec_context
    if len(tracks) > 1 or not codec_context or codec_context.channels <= 1:
        return TrackGroup(track_indices, channel_count=len(tracks), center_index=None)
    names = [channel.name for channel in codec_context.layout.channels]
    center_index = names.index("FC") if "FC" in names else None
    return TrackGroup(track_indices, channel_count=len(names), center_index=center_index)
