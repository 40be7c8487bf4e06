"""An exception in a front end is logged, and is reported to its own client only."""

import json

import pytest
from websockets.exceptions import ConnectionClosedError

from server.protocols.websocket_session import MAX_UNSPLIT_AUDIO_BYTES
from tests.support.clients import RealtimeClient
from tests.support.data import get_test_checkpoint, load_test_clips, make_silence
from tests.support.server import Server, make_fault_injection_env, wait_until

INJECTED_TRACEBACK = "RuntimeError: injected"


@pytest.fixture(scope="module")
def shared_server():
    env = make_fault_injection_env() | {"INJECT_HOST_ERRORS": "1"}
    with Server(get_test_checkpoint("nemotron-en"), env=env, front_ends=1) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Check that the test's exception is logged, and that a concurrent stream is unaffected."""
    clip, logged_count = load_test_clips()[3], shared_server.log.count(INJECTED_TRACEBACK)
    with RealtimeClient(shared_server) as concurrent_client:
        concurrent_client.configure()
        concurrent_client.send_audio(clip.samples[:20_000])
        yield shared_server
        assert concurrent_client.transcribe_turn(clip.samples[20_000:])["transcript"] == clip.text
    wait_until(lambda: shared_server.log.count(INJECTED_TRACEBACK) > logged_count)
    wait_until(shared_server.is_idle)


@pytest.mark.parametrize("frame_bytes", [640, MAX_UNSPLIT_AUDIO_BYTES + 2], ids=["whole", "split"])
def test_exception_in_frame_handling_sends_error_event_and_closes_with_1011(server, frame_bytes):
    with RealtimeClient(server) as client:
        client.configure(prompt="raise in input")
        client.socket.send(make_silence(5).tobytes()[:frame_bytes])
        error = client.wait_for_event("error")["error"]
        with pytest.raises(ConnectionClosedError, match="1011"):
            client.socket.recv(timeout=30)
    assert error["type"] == "server_error"
    assert "injected" not in error["message"]


@pytest.mark.parametrize(
    ("path", "stream", "expected_status"),
    [
        ("/v1/audio/transcriptions", False, 500),
        ("/v1/audio/transcriptions", True, 200),
        ("/page/transcript", False, 200),
    ],
)
def test_exception_in_file_job_ends_response_with_error_body(server, path, stream, expected_status):
    response = server.http.post(
        path,
        files={"file": load_test_clips()[0].path.read_bytes()},
        data={"prompt": "raise in file job", "stream": stream},
        headers={"Connection": "close"},  # uvicorn closes the connection after a 500
    )
    assert response.status_code == expected_status
    assert json.loads(response.text.removeprefix("data: "))["error"]["type"] == "server_error"
    assert "injected" not in response.text
