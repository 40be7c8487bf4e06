"""Accounts for the bytes of a track that give no audio, which FFmpeg skips without an error."""

import av
from av.container import InputContainer
from av.stream import Disposition

from server.audio.container import AudioDecodeError
from server.audio.file_slice import FileSlice

UNTIMED_FORMATS = {"mp3", "aac", "ac3", "eac3", "amr"}  # FFmpeg counts their frames to get times
# The fraction of a file that may be unread at its end, for the formats in which that is known.
MAX_UNREAD_FRACTIONS = {
    **dict.fromkeys(["mp3", "ac3", "eac3", "amr", "flac", "ogg", "aiff"], 0.0),
    "aac": 0.02,  # its packet offsets exclude the tags between frames
    "matroska,webm": 0.02,  # its index
}
# A truncated file ends in an incomplete packet or page, so a short tail is not reported.
MAX_PACKET_BYTES = 4096
MAX_LOST_TAIL_SECONDS = 2.0
MAX_FRAME_BYTES = 1024  # a larger packet may start with zeros that the decoder skips
MAX_COMFORT_NOISE_BYTES = 8
TAG_MARKERS = (b"ID3", b"TAG", b"LYRICS")
TAG_SEARCH_BYTES = 4096


class PacketLossMonitor:
    """Follows the packets of one track of `container`, which was opened from `file`."""

    def __init__(self, file: FileSlice, container: InputContainer) -> None:
        self._file = file
        self._is_untimed = container.format.name in UNTIMED_FORMATS
        self._max_unread_fraction = _get_max_unread_fraction(container)
        self._end_offset = 0  # of the last packet that was decoded
        self._decoded_bytes = 0
        self._decoded_seconds = 0.0
        self._failed_seconds = 0.0  # since that packet

    def record_packet(self, packet: av.Packet, frames: list[av.AudioFrame]) -> float:
        """Return the seconds lost before the decoded `frames` that no timestamp shows."""
        if not frames:
            # An edit list discards packets, and FFmpeg cannot decode AMR's comfort noise.
            if packet.duration and not packet.is_discard and packet.size > MAX_COMFORT_NOISE_BYTES:
                self._failed_seconds += float(packet.duration * packet.time_base)
            return 0.0
        size, offset, lost_seconds = packet.size, packet.pos or 0, 0.0
        if self._is_untimed and size > MAX_FRAME_BYTES:
            size = len(bytes(packet).lstrip(b"\0"))
            offset += packet.size - size
        if offset <= self._end_offset:  # the packets of an Ogg page all have its offset
            offset = self._end_offset
        elif self._is_untimed:
            lost_seconds = self._estimate_lost_seconds(offset - self._end_offset)
        self._end_offset = offset + size
        self._decoded_bytes += size
        for frame in frames:
            self._decoded_seconds += frame.samples / frame.sample_rate
        self._failed_seconds = 0.0
        return lost_seconds

    def check_tail(self) -> None:
        """Raise AudioDecodeError if audio follows the last packet that could be decoded."""
        lost_seconds = self._estimate_tail_seconds()
        if self._decoded_seconds and lost_seconds > MAX_LOST_TAIL_SECONDS:
            raise AudioDecodeError(
                f"The file is damaged: {self._decoded_seconds:.0f} s of audio can be decoded, "
                f"and about {lost_seconds:.0f} s cannot."
            )

    def _estimate_tail_seconds(self) -> float:
        if self._max_unread_fraction is None:
            return self._failed_seconds
        allowed_bytes = max(MAX_PACKET_BYTES, int(self._max_unread_fraction * self._file.size))
        offset = self._end_offset + allowed_bytes
        if self._file.is_zero_filled(offset):
            return 0.0
        return self._estimate_lost_seconds(self._file.size - offset)

    def _estimate_lost_seconds(self, skipped_bytes: int) -> float:
        """Return the duration of `skipped_bytes` at the mean bit rate, or 0 if they are a tag."""
        if skipped_bytes <= 0 or not self._decoded_bytes:
            return 0.0
        data = self._file.read_at(self._end_offset, min(skipped_bytes, TAG_SEARCH_BYTES))
        if any(marker in data for marker in TAG_MARKERS):
            return 0.0
        return skipped_bytes * self._decoded_seconds / self._decoded_bytes


def _get_max_unread_fraction(container: InputContainer) -> float | None:
    """Return None if the bytes after a track's last packet may belong to something else."""
    fraction = MAX_UNREAD_FRACTIONS.get(container.format.name)
    # A format without an index has its cover art in the header, or in a tag.
    streams = [
        stream
        for stream in container.streams
        if fraction or Disposition.attached_pic not in stream.disposition
    ]
    return fraction if len(streams) == 1 else None
