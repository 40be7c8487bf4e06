"""Utilities that run the third-party programs that `docker/` configures, on loopback only."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

DOCKER_DIRECTORY = Path(__file__).parents[2] / "docker"

requires_deploy_tests = pytest.mark.skipif(
    os.environ.get("KEEL_TEST_DEPLOY") != "1", reason="needs KEEL_TEST_DEPLOY=1"
)


def require_programs(*programs):
    """Return a mark that skips a test unless all `programs` are on PATH."""
    missing_programs = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing_programs), reason=f"needs {', '.join(missing_programs)}")


def get_free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def run_command(*command, **options):
    """Run `command`, assert that it succeeds, and return its stdout."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextlib.contextmanager
def run_in_background(*command, **options):
    """Yield the process of `command`, and kill it on exit."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
