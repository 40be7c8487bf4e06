"""Decoding of one track to 16 kHz. Gaps and corrupt packets become silence, preserving times."""

import itertools
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from models.types import SAMPLE_RATE
from server.audio.container import AudioDecodeError, open_container
from server.audio.file_slice import FileSlice
from server.audio.packet_loss import PacketLossMonitor

MIN_GAP_SECONDS = 0.1  # smaller differences are timestamp jitter
# A larger jump is a clock reset or a corrupt timestamp, for which players insert no silence.
MAX_GAP_SECONDS = 3600.0
MAX_BROADCAST_GAP_SECONDS = 10.0
MAX_CONSECUTIVE_ERRORS = 100
MAX_CHANNELS = 64
MAX_SAMPLE_MAGNITUDE = 1e10  # larger samples, and NaN, are replaced with zero


class FrameRun(NamedTuple):
    """Identifies consecutive frames that have the same format and no gap between them."""

    run_index: int
    leading_gap_samples: int


def read_track(file: FileSlice, track_index: int) -> Iterator[np.ndarray]:
    """Yield float32 blocks of [samples, channels] at SAMPLE_RATE, with a full scale of 1."""
    with open_container(file) as container:
        frames = _decode_frames(container, track_index, PacketLossMonitor(file, container))
        # A resampler accepts one input format and no gaps, so each run has its own.
        runs = itertools.groupby(_assign_frames_to_runs(container, frames), itemgetter(0))
        for run, run_frames in runs:
            yield from _generate_silence(run.leading_gap_samples)
            yield from _resample_frames(frame for _, frame in run_frames)


def _generate_silence(sample_count: int) -> Iterator[np.ndarray]:
    for start in range(0, sample_count, SAMPLE_RATE):
        yield np.zeros((min(SAMPLE_RATE, sample_count - start), 1), np.float32)


def _decode_frames(
    container: InputContainer, track_index: int, monitor: PacketLossMonitor
) -> Iterator[tuple[av.AudioFrame, float]]:
    """Yield each frame with the seconds that were lost before it and that no timestamp shows."""
    stream = container.streams[track_index]
    assert isinstance(stream, av.AudioStream)
    if not stream.codec_context:
        return
    for packet in _read_packets(container, stream):
        frames = _decode_packet(stream, packet)
        lost_seconds = monitor.record_packet(packet, frames)
        for frame in frames:
            yield frame, lost_seconds
            lost_seconds = 0.0
    monitor.check_tail()


def _read_packets(container: InputContainer, stream: av.AudioStream) -> Iterator[av.Packet]:
    error_count = 0
    while error_count < MAX_CONSECUTIVE_ERRORS:
        try:
            for packet in container.demux(stream):
                error_count = 0
                yield packet
            return
        except (av.FFmpegError, IndexError):  # IndexError: a stream that the header does not list
            error_count += 1
    raise AudioDecodeError(
        f"The file is damaged: {MAX_CONSECUTIVE_ERRORS} consecutive packets cannot be read."
    )


def _decode_packet(stream: av.AudioStream, packet: av.Packet) -> list[av.AudioFrame]:
    try:
        frames = stream.decode(packet)
    except av.FFmpegError:
        return []  # the next frame's timestamp accounts for the lost duration
    return [frame for frame in frames if 0 < frame.layout.nb_channels <= MAX_CHANNELS]


def _assign_frames_to_runs(
    container: InputContainer, frames: Iterator[tuple[av.AudioFrame, float]]
) -> Iterator[tuple[FrameRun, av.AudioFrame]]:
    """Yield each frame with its run. A timestamp gap or a change of format starts a new run."""
    is_broadcast = av.format.Flags.ts_discont in av.format.Flags(container.format.flags)
    max_gap_seconds = MAX_BROADCAST_GAP_SECONDS if is_broadcast else MAX_GAP_SECONDS
    expected_time = (container.start_time or 0) / av.time_base
    run = FrameRun(run_index=0, leading_gap_samples=0)
    run_format = None
    for frame, lost_seconds in frames:
        drift_seconds = 0.0 if (time := frame.time) is None else time - expected_time
        gap_seconds = lost_seconds or drift_seconds
        has_gap = MIN_GAP_SECONDS < gap_seconds <= max_gap_seconds
        frame_format = frame.format.name, frame.layout.name, frame.sample_rate
        if has_gap or frame_format != run_format:
            gap_samples = round(gap_seconds * SAMPLE_RATE) if has_gap else 0
            run = FrameRun(run_index=run.run_index + 1, leading_gap_samples=gap_samples)
            run_format = frame_format
        expected_time += frame.samples / frame.sample_rate
        if abs(drift_seconds) > MIN_GAP_SECONDS:
            expected_time += drift_seconds
        yield run, frame


def _resample_frames(frames: Iterator[av.AudioFrame]) -> Iterator[np.ndarray]:
    """Convert the frames of one run to float32 blocks of [samples, channels] at SAMPLE_RATE."""
    first_frame = next(frames)
    frames = itertools.chain([first_frame], frames)
    channel_count = first_frame.layout.nb_channels
    if first_frame.format.name == "s16" and first_frame.sample_rate == SAMPLE_RATE:
        for frame in frames:  # this common case needs no FFmpeg filter graph
            yield frame.to_ndarray().reshape(-1, channel_count) * np.float32(1 / 32768)
        return
    resampler = av.AudioResampler("flt", None, SAMPLE_RATE, frame_size=SAMPLE_RATE)
    for input_frame in itertools.chain(_coalesce_frames(frames), [None]):  # None flushes
        for output_frame in resampler.resample(input_frame):
            samples = output_frame.to_ndarray().reshape(-1, channel_count)
            yield np.where(np.abs(samples) < MAX_SAMPLE_MAGNITUDE, samples, np.float32(0))


def _coalesce_frames(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Regroup `frames` into frames of 1 s.

    That amortises the resampler's per-call overhead, and bounds its output at any sample rate.
    """
    fifo = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # AudioFifo rejects timestamps that are not contiguous
        fifo.write(frame)
        while joined_frame := fifo.read(frame.sample_rate):
            yield joined_frame
    if last_frame := fifo.read():
        yield last_frame
