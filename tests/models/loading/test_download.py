import os
import subprocess
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

from models.loading import checkpoint
from models.loading.checkpoint import Checkpoint, CheckpointError
from tests.models.loading.mock_hub import REPO_ID, run_mock_hub
from tests.support.server import KEEL_COMMAND


class MalformedHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"[1, 2]")


def test_serve_reports_failed_download_in_one_line(tmp_path):
    with HTTPServer(("127.0.0.1", 0), MalformedHubHandler) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        result = subprocess.run(
            [*KEEL_COMMAND, "serve", "--port=0", "--model=owner/model"],
            env=os.environ | env | {"HF_HUB_OFFLINE": "0"},
            capture_output=True,
            text=True,
            timeout=120,
        )
        hub.shutdown()
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("keel: owner/model") and "Error: " in line


def test_download_reports_progress_for_each_block(tmp_path, monkeypatch):
    block_bytes, block_count, on_progress = 1024, 50, Mock()
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", block_bytes)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with run_mock_hub({"model.safetensors": bytes(block_bytes * block_count)}) as hub:
        download = partial(checkpoint.snapshot_download, endpoint=hub.url, token=False)
        monkeypatch.setattr(checkpoint, "snapshot_download", download)
        assert Checkpoint.find(REPO_ID, on_progress=on_progress).revision == hub.latest_revision
    assert on_progress.call_count >= block_count


def test_download_error_names_its_cause(monkeypatch):
    failing_download = Mock(side_effect=OverflowError("timeout is too large\nDetails"))
    monkeypatch.setattr(checkpoint, "snapshot_download", failing_download)
    with pytest.raises(CheckpointError, match=r"OverflowError: timeout is too large$"):
        Checkpoint.find("owner/model")
