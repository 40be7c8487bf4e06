"""A benchmark client that uploads files sequentially."""

import time

import aiohttp
import msgspec

from server.commands.bench.clips import Clip
from server.commands.bench.config import BenchmarkConfig
from server.commands.bench.stats import BenchmarkStats


class UploadClient:
    """Posts clips one at a time. `file_contents[i]` is the encoded file of `clips[i]`."""

    def __init__(
        self,
        *,
        client_index: int,
        config: BenchmarkConfig,
        clips: list[Clip],
        file_contents: list[bytes],
        stats: BenchmarkStats,
    ) -> None:
        self._client_index = client_index
        self._config = config
        self._clips = clips
        self._file_contents = file_contents
        self._stats = stats

    async def connect(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def run(self, start_time: float) -> None:
        """Upload clips until none is left or the duration since `start_time` has elapsed."""
        for index in self._config.get_clip_indices(self._client_index, len(self._clips)):
            await self._upload_clip(self._clips[index], self._file_contents[index])
            if 0 < self._config.duration_seconds <= time.monotonic() - start_time:
                return

    async def _upload_clip(self, clip: Clip, content: bytes) -> None:
        form = self._build_form(clip, content)
        url = self._config.get_endpoint_url("audio/transcriptions")
        send_time = time.monotonic()
        async with self._session.post(url, data=form) as response:
            if response.status != 200:
                self._stats.failures[f"HTTP {response.status}"] += 1
                return
            body = await response.read()
        if self._config.use_sse:  # the last event has the full text, or an error
            body = _get_last_event_data(body)
        if (transcript := msgspec.json.decode(body).get("text")) is None:
            self._stats.failures["no text"] += 1
            return
        self._stats.final_latencies.append(time.monotonic() - send_time)
        self._stats.audio_seconds += clip.duration_seconds
        if clip.text is not None:
            self._stats.transcript_pairs[clip.text, transcript] += 1

    def _build_form(self, clip: Clip, content: bytes) -> aiohttp.FormData:
        config = self._config
        fields = {
            "model": config.model,
            "language": config.language,
            "stream": str(config.use_sse).lower(),
        }
        if config.use_word_timestamps:
            fields |= {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
        form = aiohttp.FormData({name: value for name, value in fields.items() if value})
        form.add_field("file", content, filename=clip.path.name)
        return form


def _get_last_event_data(body: bytes) -> bytes:
    """Return the JSON payload of the last server-sent event in `body` that has one."""
    data_lines = [line for line in body.splitlines() if line.startswith(b"data: {")]
    return data_lines[-1].removeprefix(b"data: ")
