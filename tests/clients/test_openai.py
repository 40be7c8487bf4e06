import shutil
import subprocess
from pathlib import Path

import pytest
import soxr

from models.types import SAMPLE_RATE
from tests.clients.doc_examples import REPOSITORY_ROOT, load_example, run_example
from tests.support.clients import encode_wav

NODE_MODULES_DIRECTORY = REPOSITORY_ROOT / ".venv" / "node_modules"
HAS_NODE_SDK = bool(shutil.which("node")) and (NODE_MODULES_DIRECTORY / "openai").is_dir()

pytestmark = pytest.mark.parametrize("mode", ["File", "Realtime"])


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_input_files(clip):
    """Write `clip` to the two files that the examples read."""
    Path("speech.wav").write_bytes(encode_wav(clip.samples).read())
    Path("speech.pcm").write_bytes(soxr.resample(clip.samples, SAMPLE_RATE, 24_000).tobytes())


def test_python_example_prints_transcript(client_fixture, mode, capsys):
    for clip in client_fixture.clips:
        write_input_files(clip)
        run_example(load_example(client_fixture.server, "Python", mode))
    client_fixture.assert_transcripts_match(capsys.readouterr().out.splitlines())


@pytest.mark.skipif(not HAS_NODE_SDK, reason="needs Node.js and the npm package openai")
def test_node_example_prints_transcript(client_fixture, mode):
    Path("node_modules").symlink_to(NODE_MODULES_DIRECTORY)
    Path("example.mjs").write_text(load_example(client_fixture.server, "Node.js", mode))
    outputs = []
    for clip in client_fixture.clips:
        write_input_files(clip)
        outputs.append(subprocess.check_output(["node", "example.mjs"], text=True, timeout=60))
    client_fixture.assert_transcripts_match(outputs)
