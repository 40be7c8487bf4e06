import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
from itertools import combinations
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from server import process
from server.commands.cli import app
from server.commands.transcribe import client
from server.commands.transcribe.paths import derive_output_paths
from tests.server.commands.mock_server import (
    MockResponse,
    RecordedRequest,
    make_error_response,
    run_mock_server,
)
from tests.support.clients import encode_wav
from tests.support.data import (
    NEMO_HYBRID,
    get_test_checkpoint,
    load_test_clips,
    make_call,
    make_silence,
)

# Like the installed script, this has the checkout on sys.path, and not the working directory.
ENTRY_POINT_CODE = f"""
import sys
sys.path[0] = {str(Path(__file__).parents[3])!r}
from server.commands.cli import app
app()
"""
TRANSCRIBE_COMMAND = [sys.executable, "-c", ENTRY_POINT_CODE, "transcribe"]
MODELS_RESPONSE = MockResponse(200, {"data": [{"id": "small", "owned_by": "keel"}]})
ANONYMOUS_MODELS_REQUEST = RecordedRequest("GET", authorization=None, body=b"")


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEEL_PORT", "0")  # disables the probe of port 8000
    for name in ("KEEL_URL", "KEEL_API_KEY", "KEEL_MODEL", "KEEL_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(client, "RETRY_INTERVAL_SECONDS", 0.01)
    # Keep pytest's signal handlers and logging configuration.
    monkeypatch.setattr(process, "interrupt_on_signals", lambda: None)
    monkeypatch.setattr(process, "configure_logging", lambda level: None)


@pytest.fixture
def server_environment(server, monkeypatch):
    """Point the command at the shared server."""
    monkeypatch.setenv("KEEL_URL", server.url)
    monkeypatch.setenv("KEEL_MODEL", str(get_test_checkpoint("nemotron-en")))


def run_transcribe(*arguments):
    return CliRunner().invoke(app, ["transcribe", *map(str, arguments)], catch_exceptions=False)


def copy_clips(*paths):
    """Copy a different test clip to each path, and return their expected txt transcripts."""
    clips = load_test_clips()[: len(paths)]
    for path, clip in zip(paths, clips):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(clip.path, path)
    return [clip.text + "\n" for clip in clips]


def read_transcripts(directory="."):
    """Return the content of each txt file under `directory`, by relative path."""
    paths = Path(directory).rglob("*.txt")
    return {str(path.relative_to(directory)): path.read_text() for path in paths}


def test_single_file_uses_local_server_and_prints_to_stdout(server, monkeypatch):
    [expected] = copy_clips("a.flac")
    monkeypatch.setenv("KEEL_PORT", server.url.rpartition(":")[2])
    result = run_transcribe("a.flac", "--model=nemotron-en")
    assert (result.exit_code, result.stdout, read_transcripts()) == (0, expected, {})
    assert result.stderr == f"Using nemotron-en at {server.url}\n"


def test_nemo_path_resolves_to_served_model_name(server, monkeypatch):
    copy_clips("a.flac")
    monkeypatch.setenv("KEEL_PORT", server.url.rpartition(":")[2])
    result = run_transcribe("a.flac", "--model", NEMO_HYBRID)
    assert result.stderr == f"Using hybrid at {server.url}\n"


@pytest.mark.usefixtures("server_environment")
def test_directory_layout_is_preserved_and_invalid_files_do_not_stop_run():
    unprintable_stem = os.fsdecode(b'-[red] "\xff"\n\x1b[2J\xe8\xaa\x9e')
    transcripts = copy_clips(
        "in/a.wav",
        "in/a.mp3",
        "in/deep/er/b.v2.FLAC",
        f"in/{unprintable_stem}.ogg",
        "in/.hidden.wav",
    )
    Path("in/notes.pdf").write_text("not audio")
    Path("in/0.wav").write_text("not audio either")
    result = run_transcribe("in", "in/a.wav", "missing.wav", "-o", "out")
    output_names = ["a.wav.txt", "a.mp3.txt", "deep/er/b.v2.txt", f"{unprintable_stem}.txt"]
    assert (result.exit_code, result.stdout) == (1, "")
    assert read_transcripts("out") == dict(zip(output_names, transcripts))
    assert "keel: in/0.wav: The file is not in a known audio format" in result.stderr
    assert "keel: missing.wav: No such file." in result.stderr
    assert r'in/-[red] "\udcff"\n\x1b[2J語.ogg -> ' in result.stderr
    assert result.stderr.endswith("4 transcribed, 0 skipped, 2 failed\n")


@pytest.mark.usefixtures("server_environment")
def test_existing_transcript_is_replaced_only_with_overwrite():
    first, second = copy_clips("a.flac", "b.flac")
    Path("a.txt").write_text("corrected")
    result = run_transcribe(".")
    assert (result.exit_code, read_transcripts()) == (0, {"a.txt": "corrected", "b.txt": second})
    assert "a.flac: skipped, since a.txt exists" in result.stderr
    assert run_transcribe(".", "--overwrite").exit_code == 0
    assert read_transcripts() == {"a.txt": first, "b.txt": second}


def test_transcript_created_during_request_is_not_overwritten():
    def create_transcript_and_respond():
        Path("a.txt").write_text("from the user")
        return MockResponse(200, "from the server")

    Path("a.wav").touch()
    with run_mock_server(MODELS_RESPONSE, create_transcript_and_respond) as mock_server:
        run_transcribe(".", "--url", mock_server.url)
    assert read_transcripts() == {"a.txt": "from the user"}


@pytest.mark.usefixtures("server_environment")
def test_srt_vtt_and_json_outputs_contain_transcript():
    [expected] = copy_clips("a.flac")
    for flags in (["-o", "talk.srt"], ["-o", ".", "-f", "vtt"], ["-o", "x/a.json", "--word-times"]):
        assert run_transcribe("a.flac", *flags).exit_code == 0
    for name, header in (("talk.srt", "1\n"), ("a.vtt", "WEBVTT")):
        subtitles = Path(name).read_text()
        assert subtitles.startswith(header)
        assert expected in subtitles
    words = json.loads(Path("x/a.json").read_text())["words"]
    assert [word["word"] for word in words] == expected.split()


def test_derive_output_paths_never_collide():
    names = ["a", "a.wav", "a.mp3", "a.txt", "a.wav.mp3", "a.wav.txt", "a.txt.wav", "a.wav.wav"]
    for files in combinations(map(Path, names), 3):
        assert len(set(derive_output_paths(list(files), ".txt"))) == 3
    assert derive_output_paths([Path("a.txt")], ".txt") == [Path("a.txt.txt")]


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (["--model=large"], "has no model large, only "),
        (["--language=klingon"], "does not know the language `klingon`"),
        (["-o", "both.txt"], "set --output to a directory"),
    ],
)
@pytest.mark.usefixtures("server_environment")
def test_fatal_error_prints_one_line_and_writes_no_transcript(flags, expected_error):
    copy_clips("a.flac", "b.flac")
    result = run_transcribe(".", *flags)
    [line] = result.stderr.splitlines()
    assert expected_error in line
    assert (result.exit_code, read_transcripts()) == (1, {})


def test_unwritable_output_or_empty_directory_sends_no_request():
    Path("a.wav").touch()
    Path("empty").mkdir()
    with run_mock_server(MODELS_RESPONSE) as mock_server:
        for flags in (["a.wav", "-o", "a.wav/out"], ["empty"]):
            assert run_transcribe(*flags, "--url", mock_server.url).exit_code == 1
    assert mock_server.requests == []


def test_client_authenticates_and_retries_until_server_is_available():
    Path("a.wav").write_text("the audio")
    unavailable = make_error_response(503, "engine_unavailable")
    full = make_error_response(429, "server_full")
    models_responses = make_error_response(401, "invalid_api_key"), unavailable, MODELS_RESPONSE
    upload_responses = full, unavailable, None, full, MockResponse(200, "words")
    flags = ["--language=de", "--prompt=A talk", "--keyword=Keel", "--keyword=Triton"]
    with run_mock_server(*models_responses, *upload_responses) as mock_server:
        url = f"{mock_server.url}/v1/"
        result = run_transcribe("a.wav", "--url", url, "--api-key=secret", *flags)
    assert (result.exit_code, result.stdout) == (0, '"words"')
    authorizations = [request.authorization for request in mock_server.requests]
    assert authorizations == [None, *["Bearer secret"] * 7]
    form_parts = mock_server.requests[-1].body.split(b"\r\n--")
    form_values = [part.partition(b"\r\n\r\n")[2] for part in form_parts]
    assert b"|".join(form_values) == b"de|A talk|auto|Keel|Triton|text||the audio|"


@pytest.mark.parametrize(
    ("response", "expected_error"),
    [(None, "lost the connection"), (make_error_response(503, "oom"), "a.wav: Mock error oom.")],
)
def test_client_stops_retrying_after_unavailable_timeout(monkeypatch, response, expected_error):
    monkeypatch.setattr(client, "UNAVAILABLE_TIMEOUT_SECONDS", 0.05)
    Path("a.wav").touch()
    with run_mock_server(MODELS_RESPONSE, response) as mock_server:
        result = run_transcribe("a.wav", "--url", mock_server.url)
    assert result.exit_code == 1
    assert expected_error in result.stderr


def test_client_retries_full_server_without_timeout(monkeypatch):
    monkeypatch.setattr(client, "UNAVAILABLE_TIMEOUT_SECONDS", 0)
    Path("a.wav").touch()
    full = make_error_response(429, "server_full")
    with run_mock_server(MODELS_RESPONSE, *[full] * 5, MockResponse(200, "words")) as mock_server:
        result = run_transcribe("a.wav", "--url", mock_server.url)
    assert (result.exit_code, result.stdout) == (0, '"words"')
    assert result.stderr == "Waiting: Mock error server_full.\n"


def test_files_are_uploaded_concurrently():
    barrier = threading.Barrier(3, timeout=10)
    for name in "abc":
        Path(f"{name}.wav").touch()
    with run_mock_server(MODELS_RESPONSE, lambda: MockResponse(200, barrier.wait())) as mock_server:
        run_transcribe(".", "--url", mock_server.url, "--jobs=3")
    assert sorted(read_transcripts().values()) == ["0", "1", "2"]


@pytest.mark.parametrize(
    "response",
    [
        MockResponse(200, "<html>"),
        MockResponse(200, {"data": [{"id": "a", "owned_by": "other"}]}),
        MockResponse(401, {"error": "no"}),
    ],
)
def test_non_keel_server_receives_neither_audio_nor_api_key(response):
    Path("a.wav").touch()
    with run_mock_server(response) as mock_server:
        result = run_transcribe("a.wav", "--url", mock_server.url, "--api-key=secret")
    assert result.exit_code == 1
    assert result.stderr == f"keel: {mock_server.url} is not a Keel server\n"
    assert mock_server.requests == [ANONYMOUS_MODELS_REQUEST]


@pytest.mark.usefixtures("server_environment")
def test_progress_bar_is_shown_on_terminal():
    copy_clips("a.flac", "b.flac")
    controller_fd, terminal_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run([*TRANSCRIBE_COMMAND, "."], stderr=terminal_fd, env=environment, check=True)
    assert b"2/2" in os.read(controller_fd, 1 << 20)
    os.close(controller_fd)
    os.close(terminal_fd)


def test_temporary_server_ignores_working_directory_modules_and_exits_on_sigint():
    """Checks several properties in one test, because each server startup takes seconds."""
    [expected] = copy_clips("in/a.flac")
    Path("in/long.flac").write_bytes(encode_wav(make_silence(1800), format="FLAC").read() * 40)
    shutil.copytree(get_test_checkpoint("nemotron-en"), "models/custom")
    for name in ("server.py", "models/__init__.py", "cuda_cache.py", "signal.py", "pickle.py"):
        Path(name).write_text("raise SystemExit('Imported from the working directory')")
    with run_mock_server(MockResponse(200, "<html>")) as mock_server:
        command = subprocess.Popen(
            [*TRANSCRIBE_COMMAND, "in", "--model=models/custom"],
            env=os.environ | {"KEEL_PORT": str(mock_server.server_port), "HF_HUB_OFFLINE": "1"},
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        assert command.stderr.readline() == f"{mock_server.url} is not a Keel server\n"
        assert command.stderr.readline() == "in/a.flac -> in/a.txt\n"
    children = psutil.Process(command.pid).children()
    os.killpg(command.pid, signal.SIGINT)  # as Ctrl-C does
    # The children inherit stderr, so this returns only after all of them have exited.
    _, remaining_stderr = command.communicate(timeout=20)

    assert (command.returncode, remaining_stderr) == (130, "")
    assert len(children) >= 2
    assert mock_server.requests == [ANONYMOUS_MODELS_REQUEST]
    assert sorted(path.name for path in Path("in").iterdir()) == ["a.flac", "a.txt", "long.flac"]
    assert read_transcripts("in") == {"a.txt": expected}


@pytest.mark.parametrize(
    ("configured_models", "expected_name"),
    [(None, b""), ("small,large", b""), ("small", b"small"), ("large,small", b"large")],
)
def test_model_name_is_sent_only_to_select_specific_model(
    monkeypatch, configured_models, expected_name
):
    copy_clips("a.flac")
    if configured_models:
        monkeypatch.setenv("KEEL_MODEL", configured_models)
    models = {"data": [{"id": name, "owned_by": "keel"} for name in ("small", "large")]}
    with run_mock_server(MockResponse(200, models), MockResponse(200, "words")) as mock_server:
        assert run_transcribe("a.flac", "--url", mock_server.url).exit_code == 0
    assert b'name="model"\r\n\r\n' + expected_name + b"\r\n" in mock_server.requests[-1].body


@pytest.mark.parametrize(
    ("options", "expected"), [([], {0, 1}), (["--channels", "mix"], {"absent"})]
)
def test_transcribe_separates_call_unless_channels_is_mix(server_environment, options, expected):
    Path("call.wav").write_bytes(encode_wav(make_call()[0]).getvalue())
    body = json.loads(run_transcribe("call.wav", "-f", "json", *options).stdout)
    assert {segment.get("channel", "absent") for segment in body["segments"]} == expected
