import os
from dataclasses import dataclass

import pytest

from tests.support.data import (
    WHISPER_TINY,
    Clip,
    get_test_checkpoint,
    load_speech_clip,
    load_test_clips,
    normalize_words,
)
from tests.support.server import Server, wait_until

# Pipecat's VAD runs on ONNX Runtime, which sends telemetry by default.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OTEL_SDK_DISABLED"] = "true"

WHISPER_CLIP_NAMES = ("3879-174923-0005", "3752-4944-0041")


@dataclass(kw_only=True)
class ClientFixture:
    """A running server, and two clips that its model transcribes without errors."""

    server: Server
    clips: list[Clip]

    def assert_transcripts_match(self, transcripts):
        """Check that `transcripts` has the words of each clip, in order."""
        expected = [normalize_words(clip.text) for clip in self.clips]
        assert [normalize_words(transcript) for transcript in transcripts] == expected


@pytest.fixture(scope="package", params=["nemotron", "whisper"])
def shared_client_fixture(request):
    if request.param == "nemotron":
        model = get_test_checkpoint("nemotron-en")
        clips = load_test_clips()[2:4]
    else:
        model = WHISPER_TINY
        clips = [load_speech_clip(name) for name in WHISPER_CLIP_NAMES]
    with Server(model, key="a-key") as server:
        yield ClientFixture(server=server, clips=clips)


@pytest.fixture
def client_fixture(shared_client_fixture):
    yield shared_client_fixture
    wait_until(shared_client_fixture.server.is_idle)
    assert "ERROR" not in shared_client_fixture.server.log
