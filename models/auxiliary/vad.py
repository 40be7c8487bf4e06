"""Batched voice activity detection: incremental for streams, and in one pass for a clip."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from cuda_cache.arena import ROWS, CapacityRequest, TensorSpec
from cuda_cache.lease import Lease
from cuda_cache.stage import Stage, make_buckets, make_int_spec
from models.audio.gain import compute_quiet_gain
from models.auxiliary.silero import (
    LSTM_WIDTH,
    VAD_CONTEXT_SAMPLES,
    VAD_WINDOW_SAMPLES,
    Silero,
    split_windows,
)
from models.batching.allocation_queue import AllocationRequest
from models.batching.batch_queue import BatchQueue, InFlightBatch
from models.batching.isolation import fail_request
from models.batching.traffic_class import TrafficClass
from models.context import LoadedModel, ModelContext
from models.features.padding import extract_blocks, get_silence
from models.types import MAX_WINDOW_SAMPLES, SAMPLE_BYTES, SAMPLE_RATE

SPEECH_THRESHOLD = 0.35  # low, because losing speech is worse than transcribing noise
MIN_SPEECH_WINDOWS = 4  # consecutive; the onset of a beep can exceed the threshold for three
# Silero misses a quarter of the speech that peaks at -50 dB. A stream's later audio is unknown, so
# its gain is much lower than a file's, to avoid amplifying the noise before the first word.
MAX_STREAM_GAIN = 8.0

LIVE_STEP_WINDOWS = 5  # 160 ms
CATCH_UP_STEP_WINDOWS = 48  # for a stream with a backlog
MAX_LIVE_ROWS, MAX_CATCH_UP_ROWS = 2048, 128
FILE_SLOTS = 128

# A clip is scanned as parallel blocks. Each warms up its LSTM on the end of the previous block.
SCAN_BLOCK_WINDOWS, SCAN_WARM_UP_WINDOWS = 32, 8
SCAN_STRIDE_SAMPLES = SCAN_BLOCK_WINDOWS * VAD_WINDOW_SAMPLES
SCAN_OVERLAP_SAMPLES = VAD_CONTEXT_SAMPLES + SCAN_WARM_UP_WINDOWS * VAD_WINDOW_SAMPLES
SCAN_BLOCK_SAMPLES = SCAN_OVERLAP_SAMPLES + SCAN_STRIDE_SAMPLES


def has_min_speech(probabilities: Sequence[float] | np.ndarray) -> bool:
    """Return whether audio with these speech probabilities should produce any text."""
    is_speech = np.asarray(probabilities) >= SPEECH_THRESHOLD
    return b"\1" * MIN_SPEECH_WINDOWS in is_speech.tobytes()


class VadListener(Protocol):
    def on_vad_output(self, probabilities: list[float]) -> None:
        """Receive the speech probability of each of the stream's next windows."""

    def on_error(self, error: Exception) -> None: ...


class VadStream:
    """Buffers one stream's audio for the VAD. It is the `BatchItem` of the streaming stages."""

    row_count = 1

    def __init__(
        self, vad: "Vad", listener: VadListener, traffic_class: TrafficClass = TrafficClass.LIVE
    ) -> None:
        self.lease = Lease()
        self.traffic_class = traffic_class
        self.pcm = bytearray(VAD_CONTEXT_SAMPLES * SAMPLE_BYTES)  # unprocessed, after its context
        self.slot = 0  # the scratch row, until one is allocated
        self.has_state = False  # whether the slot holds this stream's state yet
        self._listener = listener
        self._vad = vad
        self._is_queued = False
        request = AllocationRequest(
            lease=self.lease,
            traffic_class=traffic_class,
            on_allocated=self._on_allocated,
            on_error=self.fail,
        )
        vad.slot_queue.add(request)

    @property
    def pending_window_count(self) -> int:
        """The number of complete windows whose probability has not been delivered."""
        return (len(self.pcm) // SAMPLE_BYTES - VAD_CONTEXT_SAMPLES) // VAD_WINDOW_SAMPLES

    def feed(self, pcm: bytes | bytearray) -> bool:
        """Append audio. Return True if a call of `on_vad_output` is now pending."""
        self.pcm += pcm
        return self._is_queued or self._enqueue()

    def on_result(self, probabilities: list[float]) -> None:
        if self.lease.is_released:
            return
        del self.pcm[: len(probabilities) * VAD_WINDOW_SAMPLES * SAMPLE_BYTES]
        self.has_state, self._is_queued = True, False
        self._enqueue()
        listener = self._listener
        try:
            listener.on_vad_output(probabilities)
        except Exception as error:  # `fail` would do nothing if the listener has closed the stream
            fail_request(listener.on_error, error)

    def fail(self, error: Exception) -> None:
        if not self.lease.is_released:
            self._listener.on_error(error)

    def close(self) -> None:
        if not self.lease.is_released:
            self.lease.release()
            self.pcm.clear()
            del self._listener  # breaks a reference cycle

    def _on_allocated(self, slot: int) -> None:
        self.slot = slot
        self._enqueue()

    def _enqueue(self) -> bool:
        window_count = self.pending_window_count
        if window_count and self.slot:
            self._is_queued = True
            has_backlog = window_count > CATCH_UP_STEP_WINDOWS // 2
            (self._vad.catch_up_queue if has_backlog else self._vad.live_queue).add(self)
        return window_count > 0


class Vad(LoadedModel):
    """Serves `VadStream`s and `find_speech` for every model of an engine."""

    def __init__(self, context: ModelContext) -> None:
        super().__init__(context)
        self._silero = Silero(context.memory)
        stream_count = context.stream_capacity.requested
        batch_windows = context.profile.max_batch_windows
        specs = {
            "state": TensorSpec((ROWS, 2, LSTM_WIDTH), torch.float32),
            "peak": TensorSpec((ROWS,), torch.float32),
        }
        # A live session needs one slot for turn detection and one for its `SpeechGate`.
        slot_count = 2 * stream_count + FILE_SLOTS
        request = CapacityRequest(slot_count, minimum=slot_count)
        self.pool = context.memory.create_pool("streams", specs, request)
        self.slot_queue = context.add_allocation_queue(self.pool)
        self.live_queue = self._add_stream_queue(
            "live", LIVE_STEP_WINDOWS, max_rows=min(MAX_LIVE_ROWS, stream_count)
        )
        self.catch_up_queue = self._add_stream_queue(
            "catch-up", CATCH_UP_STEP_WINDOWS, max_rows=min(MAX_CATCH_UP_ROWS, 16 * batch_windows)
        )
        inputs = [TensorSpec((ROWS, SCAN_BLOCK_SAMPLES), torch.int16), make_int_spec(1)]
        buckets = make_buckets(_count_blocks(MAX_WINDOW_SAMPLES) * batch_windows, min_size=32)
        scan_stage = context.memory.add_stage("scan", self._forward_blocks, inputs, buckets)
        self._scan = context.add_async_stage(scan_stage)

    async def find_speech(self, samples: np.ndarray) -> np.ndarray:
        """Return the start in seconds of each speech window in at most 30 s of int16 `samples`.

        The result is empty if the clip fails `has_min_speech`.
        """
        block_count = _count_blocks(len(samples))
        padding_samples = block_count * SCAN_BLOCK_SAMPLES - SCAN_OVERLAP_SAMPLES - len(samples)
        payload = [get_silence(SCAN_OVERLAP_SAMPLES), samples, get_silence(padding_samples)]
        output = await self._scan([(index,) for index in range(block_count)], payload)
        probabilities = output.ravel()[: math.ceil(len(samples) / VAD_WINDOW_SAMPLES)]
        if not has_min_speech(probabilities):
            return np.empty(0)
        return np.flatnonzero(probabilities >= SPEECH_THRESHOLD) * VAD_WINDOW_SAMPLES / SAMPLE_RATE

    def _add_stream_queue(
        self, name: str, step_windows: int, max_rows: int
    ) -> BatchQueue[VadStream]:
        sample_count = VAD_CONTEXT_SAMPLES + step_windows * VAD_WINDOW_SAMPLES
        inputs = [TensorSpec((ROWS, sample_count), torch.int16), make_int_spec(3)]
        buckets = make_buckets(max_rows, min_size=32)
        stage = self.context.memory.add_stage(name, self._forward_streams, inputs, buckets)
        return self.context.add_batch_queue(stage, partial(_launch_streams, stage, step_windows))

    def _forward_streams(self, pcm: Tensor, rows: Tensor) -> Tensor:
        """Return probabilities [streams, windows], and store each state after `last_window`."""
        slot, has_state, last_window = rows.unbind(1)
        windows = split_windows(pcm)
        initial_peak = self.pool["peak"][slot].where(has_state > 0, 0.0)
        initial_state = self.pool["state"][slot].where(has_state[:, None, None] > 0, 0.0)
        peaks = windows.abs().amax(2).cummax(1).values.maximum(initial_peak[:, None])
        gain = compute_quiet_gain(peaks, MAX_STREAM_GAIN)
        probabilities, states = self._silero(windows * gain[:, :, None], initial_state)
        last = (torch.arange(len(rows), device=rows.device), last_window)
        final_state, final_peak = states[last], peaks[last]
        # These allocate nothing and come last, so a step that runs out of memory can be retried.
        self.pool["state"].index_copy_(0, slot, final_state)
        self.pool["peak"].index_copy_(0, slot, final_peak)
        return probabilities

    def _forward_blocks(self, pcm: Tensor, rows: Tensor) -> Tensor:
        """Return probabilities [blocks, SCAN_BLOCK_WINDOWS]."""
        (block_index,) = rows.unbind(1)
        blocks = extract_blocks(pcm, block_index, SCAN_BLOCK_SAMPLES, SCAN_STRIDE_SAMPLES)
        initial_state = torch.zeros(len(blocks), 2, LSTM_WIDTH, device=blocks.device)
        probabilities, _ = self._silero(split_windows(blocks), initial_state)
        return probabilities[:, SCAN_WARM_UP_WINDOWS:].contiguous()


def _count_blocks(sample_count: int) -> int:
    return max(1, math.ceil(sample_count / SCAN_STRIDE_SAMPLES))


def _launch_streams(stage: Stage, step_windows: int, streams: list[VadStream]) -> InFlightBatch:
    row_bytes = (VAD_CONTEXT_SAMPLES + step_windows * VAD_WINDOW_SAMPLES) * SAMPLE_BYTES
    pcm = b"".join([stream.pcm[:row_bytes].ljust(row_bytes, b"\0") for stream in streams])
    columns = np.array([(s.slot, s.has_state, s.pending_window_count) for s in streams]).T
    slot, has_state, pending_window_count = columns
    window_counts = pending_window_count.clip(max=step_windows)
    rows = np.stack([slot, has_state, window_counts - 1], axis=1)

    def unbatch(output: np.ndarray) -> list[list[float]]:
        return [row[:count] for row, count in zip(output.tolist(), window_counts.tolist())]

    return InFlightBatch(stage(np.frombuffer(pcm, np.int16), rows), unbatch)
