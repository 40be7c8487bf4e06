import os
import subprocess
import tempfile

import pytest

from server.supervisor import temporary_directory
from server.supervisor.errors import ServerError
from server.supervisor.temporary_directory import create_socket_directory
from tests.support.server import KEEL_COMMAND


@pytest.fixture
def set_tmpdir(monkeypatch):
    def set_tmpdir(directory):
        monkeypatch.setenv("TMPDIR", str(directory))
        monkeypatch.setattr(tempfile, "tempdir", None)  # the cached result of `gettempdir`

    return set_tmpdir


def test_serve_without_writable_temporary_directory_prints_one_error_line():
    # With this limit, every write to a file fails, as it does on a full disk.
    command = ["sh", "-c", 'ulimit -f 0 && exec "$@"', "sh", *KEEL_COMMAND, "serve", "--port=0"]
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("keel: No usable temporary directory") and "set TMPDIR" in line


def test_read_only_tmpdir_falls_back_with_warning(set_tmpdir, caplog):
    set_tmpdir("/proc")  # not even root can create a file there
    with create_socket_directory(engine_count=1) as directory:
        assert directory.is_dir()
    assert not directory.exists()
    assert f"Cannot write to /proc, so temporary files go to {directory.parent}" in caplog.text


def test_long_tmpdir_without_fallback_raises_server_error(set_tmpdir, tmp_path, monkeypatch):
    long_directory = tmp_path / ("x" * 97)
    long_directory.mkdir()
    set_tmpdir(long_directory)
    monkeypatch.setattr(temporary_directory, "SHORT_TEMPORARY_DIRECTORIES", ["/proc"])
    with pytest.raises(ServerError, match="shorter path"), create_socket_directory(engine_count=1):
        pass
    assert not any(long_directory.iterdir())
