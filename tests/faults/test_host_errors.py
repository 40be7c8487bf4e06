"""A host-side exception fails one request, is logged, and leaves every other client served."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types.realtime import ConversationItemInputAudioTranscriptionFailedEvent as FailedEvent

from tests.support.clients import RealtimeClient
from tests.support.data import get_test_checkpoint, load_test_clips, normalize_words
from tests.support.server import Server, make_fault_injection_env, wait_until

# The prompt of a request selects where `fault_injection` raises an exception for it.
FAULTS = [
    ("nemotron-en", "open"),
    ("nemotron-en", "launch"),
    ("nemotron-en", "result"),
    ("qwen3-asr", "open"),
    ("qwen3-asr", "coroutine"),
]


@pytest.fixture(scope="module")
def shared_server():
    env = make_fault_injection_env() | {"INJECT_HOST_ERRORS": "1"}
    with Server(
        get_test_checkpoint("nemotron-en"), get_test_checkpoint("qwen3-asr"), env=env
    ) as server:
        yield server


@pytest.fixture
def server(shared_server):
    logged_count = shared_server.log.count("RuntimeError: injected")
    process_ids = [child.pid for child in shared_server.get_child_processes()]
    yield shared_server
    wait_until(shared_server.is_idle)
    assert shared_server.log.count("RuntimeError: injected") > logged_count
    assert [child.pid for child in shared_server.get_child_processes()] == process_ids


@pytest.mark.parametrize(("model", "fault"), FAULTS)
def test_exception_fails_only_its_own_file(server, model, fault):
    clip, prompts = load_test_clips()[4], ["", "", f"raise in {fault}", "", ""]

    def post_clip(prompt):
        return server.post(clip.path.read_bytes(), model=model, prompt=prompt)

    with ThreadPoolExecutor(len(prompts)) as pool:
        responses = list(pool.map(post_clip, prompts))
    assert [response.status_code for response in responses] == [200, 200, 500, 200, 200]
    assert "injected" not in responses.pop(2).text
    assert all(
        normalize_words(response.json()["text"]) == normalize_words(clip.text)
        for response in responses
    )


@pytest.mark.parametrize(("model", "fault"), FAULTS)
def test_exception_in_model_fails_only_its_own_turn(server, model, fault):
    clip = load_test_clips()[4]
    with RealtimeClient(server) as healthy, RealtimeClient(server) as failing:
        healthy.configure(model=model)
        failing.configure(model=model, prompt=f"raise in {fault}")
        healthy.send_audio(clip.samples[:20_000])
        failing.send_audio(clip.samples)
        failing.send("commit")
        failing.update(transcription={"prompt": ""})
        failing.send_audio(clip.samples[:20_000])  # the next turn waits behind the failing one
        item_id = failing.wait_for_event("committed")["item_id"]
        failure = FailedEvent.model_validate(failing.wait_for_event("failed"))
        transcripts = [
            client.transcribe_turn(clip.samples[20_000:])["transcript"]
            for client in (healthy, failing)
        ]
    assert (failure.item_id, failure.error.type) == (item_id, "server_error")
    assert "injected" not in failure.error.message
    assert list(map(normalize_words, transcripts)) == [normalize_words(clip.text)] * 2


def test_exception_in_event_delivery_fails_only_its_own_stream(server):
    clip = load_test_clips()[4]
    with RealtimeClient(server) as healthy, RealtimeClient(server) as failing:
        healthy.configure()
        failing.configure(prompt="raise in delivery")
        healthy.send_audio(clip.samples[:20_000])
        failing.send_audio(clip.samples)
        assert failing.wait_for_event("error")["error"]["type"] == "server_error"
        assert normalize_words(
            healthy.transcribe_turn(clip.samples[20_000:])["transcript"]
        ) == normalize_words(clip.text)
