"""Runs the `keel` command in a subprocess."""

import subprocess

from tests.support.server import KEEL_COMMAND


def run_keel(*arguments):
    return subprocess.run(
        [*KEEL_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=180
    )
