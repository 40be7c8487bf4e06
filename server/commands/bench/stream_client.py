"""A benchmark client that streams audio over a websocket in real time."""

import asyncio
import math
import time
from collections import deque
from typing import Any

import aiohttp
import msgspec

from server.commands.bench.clips import Clip
from server.commands.bench.config import BenchmarkConfig
from server.commands.bench.frames import get_sample_rate
from server.commands.bench.stats import BenchmarkStats

FINAL_TRANSCRIPT_TIMEOUT_SECONDS = 60


class ConnectionLostError(Exception):
    """The server closed the websocket or sent an error event."""


class StreamClient:
    """One live stream. `clip_frames[i]` holds the encoded messages of `clips[i]`."""

    def __init__(
        self,
        *,
        client_index: int,
        config: BenchmarkConfig,
        clips: list[Clip],
        clip_frames: list[list[bytes]],
        stats: BenchmarkStats,
    ) -> None:
        self._client_index = client_index
        self._config = config
        self._clips = clips
        self._clip_frames = clip_frames
        self._stats = stats
        self._end_time = math.inf  # of the measured period
        self._frame_send_times: list[float] = []
        self._turn_end_times: deque[float] = deque()  # of turns that have no transcript yet
        self._sent_clips: list[Clip] = []
        self._transcripts: list[str] = []

    async def connect(self, session: aiohttp.ClientSession) -> None:
        """Open the websocket and configure the transcription session."""
        url = self._config.get_endpoint_url("realtime?intent=transcription")
        self._socket = await session.ws_connect(url)
        await self._socket.send_json(_build_session_update(self._config))
        while (await self._receive_event())["type"] != "session.updated":
            pass

    async def run(self, start_time: float) -> None:
        """Stream clips, starting at this client's offset in the ramp-up after `start_time`."""
        config = self._config
        if config.duration_seconds:
            self._end_time = start_time + config.ramp_up_seconds + config.duration_seconds
        offset_seconds = config.ramp_up_seconds * self._client_index / config.client_count
        try:
            async with asyncio.TaskGroup() as tasks:
                receive_task = tasks.create_task(self._receive_transcripts())
                await self._send_clips(start_time + offset_seconds)
                # The server answers this event after it has acknowledged every commit.
                await self._socket.send_json({"type": "input_audio_buffer.clear"})
                await asyncio.wait_for(receive_task, FINAL_TRANSCRIPT_TIMEOUT_SECONDS)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            await self._socket.close()
        self._record_totals()

    async def _send_clips(self, start_time: float) -> None:
        config, send_times = self._config, self._frame_send_times
        frame_seconds = config.frame_ms / 1000
        opcode = aiohttp.WSMsgType.BINARY if config.use_binary_frames else aiohttp.WSMsgType.TEXT
        for next_index in config.get_clip_indices(self._client_index, len(self._clips)):
            remaining_frames = (self._end_time - start_time) / frame_seconds - len(send_times)
            clip_index = self._select_clip(next_index, remaining_frames)
            for frame in self._clip_frames[clip_index]:
                scheduled_time = start_time + len(send_times) * frame_seconds
                await asyncio.sleep(scheduled_time - time.monotonic())
                send_times.append(now := time.monotonic())
                self._stats.send_delays.append(now - scheduled_time)
                await self._socket.send_frame(frame, opcode)
            self._sent_clips.append(self._clips[clip_index])
            if not config.use_server_vad:
                self._turn_end_times.append(time.monotonic())
                await self._socket.send_json({"type": "input_audio_buffer.commit"})
            if start_time + len(send_times) * frame_seconds >= self._end_time:
                return

    def _select_clip(self, next_index: int, remaining_frames: float) -> int:
        """Return `next_index` if that clip fits, else the clip nearest to `remaining_frames`."""
        if len(self._clip_frames[next_index]) <= remaining_frames:
            return next_index
        distances = [abs(len(frames) - remaining_frames) for frames in self._clip_frames]
        return distances.index(min(distances))

    async def _receive_transcripts(self) -> None:
        pending_item_count, is_cleared = 0, False
        while pending_item_count or not is_cleared:
            event = await self._receive_event()
            match event["type"].rpartition(".")[2]:
                case "delta" if "audio_end_ms" in event:
                    send_time = self._get_send_time(event["audio_end_ms"])
                    self._record_latency(self._stats.delta_latencies, send_time)
                case "speech_stopped":
                    self._turn_end_times.append(self._get_send_time(event["audio_end_ms"]))
                case "committed":
                    pending_item_count += 1
                case "completed":
                    pending_item_count -= 1
                    self._transcripts.append(event["transcript"])
                    turn_end_time = self._turn_end_times.popleft()
                    self._record_latency(self._stats.final_latencies, turn_end_time)
                case "cleared":
                    is_cleared = True

    async def _receive_event(self) -> dict[str, Any]:
        message = await self._socket.receive()
        if message.type != aiohttp.WSMsgType.TEXT:
            raise ConnectionLostError(f"closed with code {self._socket.close_code}")
        event = msgspec.json.decode(message.data)
        if "error" in event:
            raise ConnectionLostError(event["error"]["message"])
        return event

    def _get_send_time(self, audio_end_ms: int) -> float:
        """Return the send time of the frame with the last sample before `audio_end_ms`."""
        frame_index = (audio_end_ms - 1) // self._config.frame_ms
        return self._frame_send_times[min(frame_index, len(self._frame_send_times) - 1)]

    def _record_latency(self, latencies: list[float], send_time: float) -> None:
        # Clients disconnect after the end time, so later latencies come from a lighter load.
        if send_time <= self._end_time:
            latencies.append(time.monotonic() - send_time)

    def _record_totals(self) -> None:
        self._stats.audio_seconds += len(self._frame_send_times) * self._config.frame_ms / 1000
        references = [clip.text for clip in self._sent_clips if clip.text is not None]
        if len(references) == len(self._sent_clips):
            self._stats.transcript_pairs[" ".join(references), " ".join(self._transcripts)] += 1


def _build_session_update(config: BenchmarkConfig) -> dict[str, Any]:
    transcription = {"model": config.model}
    if config.language:
        transcription["language"] = config.language
    audio_input = {
        "format": {
            "type": "audio/pcmu" if config.use_g711 else "audio/pcm",
            "rate": get_sample_rate(config),
        },
        "transcription": transcription,
        "turn_detection": {"type": "server_vad"} if config.use_server_vad else None,
    }
    session = {"type": "transcription", "audio": {"input": audio_input}}
    return {"type": "session.update", "session": session}
