"""A replacement for `EngineClient` that records requests instead of sending them."""

from collections import Counter

from models.types import ModelInfo
from server.ipc.engine_client import Channel

MODEL_NAME = "fake-model"


class FakeEngineClient:
    def __init__(self, prefetch_limit=1):
        self.channel = Channel(self, channel_id=1)
        self.prefetch_limits = {MODEL_NAME: prefetch_limit}
        self.unanswered_chunk_counts = Counter()
        self.unreported_latencies = []
        self.requests = []

    def send(self, request):
        self.requests.append(request)

    def get_requests(self, request_type):
        return [request for request in self.requests if isinstance(request, request_type)]


def make_model_info(**overrides):
    return ModelInfo(
        name=MODEL_NAME,
        language_aliases={},
        language_names={},
        max_concurrent_file_chunks=1,
        chunk_ms=160,
        **overrides,
    )
