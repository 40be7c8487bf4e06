"""The options of a benchmark run."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BenchmarkConfig:
    url: str
    model: str
    language: str | None
    api_key: str | None
    stream_count: int  # live streams; 0 benchmarks file uploads instead
    upload_client_count: int
    duration_seconds: float  # 0 sends each clip once
    frame_ms: int
    use_binary_frames: bool
    use_server_vad: bool
    use_g711: bool
    use_word_timestamps: bool
    use_sse: bool

    @property
    def is_live(self) -> bool:
        return self.stream_count > 0

    @property
    def client_count(self) -> int:
        return self.stream_count or self.upload_client_count

    @property
    def ramp_up_seconds(self) -> float:
        """The period over which streams start, so that their turns are not synchronized.

        `duration_seconds` is counted from its end.
        """
        return max(self.duration_seconds / 10, self.frame_ms / 1000)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def get_endpoint_url(self, path: str) -> str:
        return f"{self.url.rstrip('/').removesuffix('/v1')}/v1/{path}"

    def get_clip_indices(self, client_index: int, clip_count: int) -> Iterable[int]:
        """Return a client's clips: an endless cycle in a timed run, otherwise its even share."""
        if self.duration_seconds:
            return (index % clip_count for index in itertools.count(client_index))
        return range(client_index % clip_count, clip_count, self.client_count)
