import pytest

from tests.support.data import NEMO_HYBRID, WHISPER_TINY, get_test_checkpoint
from tests.support.server import Server, wait_until


@pytest.fixture(scope="package")
def shared_server():
    """A server with whisper-tiny as its default model, the test checkpoints and a `.nemo` file."""
    checkpoints = map(get_test_checkpoint, ("nemotron-en", "nemotron-3.5", "qwen3-asr"))
    with Server(WHISPER_TINY, *checkpoints, NEMO_HYBRID, front_ends=2, max_streams=8) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """The shared server. After the test, every slot must be free and no error logged."""
    yield shared_server
    wait_until(shared_server.is_idle)
    assert "ERROR" not in shared_server.log
    assert "Traceback" not in shared_server.log
