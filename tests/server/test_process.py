"""Signal handlers and thread counts, each in a new interpreter."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs affinity and cgroups")

PRINT_CHILD_THREAD_COUNT = """
import server.process
server.process.spawn("tests.server.print_thread_count").join()
"""
# In a private mount namespace, this presents the cgroup files of `docker run --cpus 1`.
ONE_CPU_QUOTA_PREFIX = [
    *("unshare", "--map-root-user", "--mount", "sh", "-c"),
    'mount -t tmpfs none /sys/fs/cgroup && echo 100000 100000 >/sys/fs/cgroup/cpu.max && exec "$@"',
    "sh",
]


def run_python(code, prefix=(), **variables):
    """Run `code` under the command `prefix`, and return its output."""
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [*prefix, sys.executable, "-c", code]
    output = subprocess.check_output(command, env=env | variables, text=True, timeout=120)
    return output.strip()


def test_thread_count_follows_affinity():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run_python(code + PRINT_CHILD_THREAD_COUNT) == "1 1"


def test_thread_count_follows_cgroup_quota_unless_set_explicitly():
    if subprocess.run(["env", *ONE_CPU_QUOTA_PREFIX, "true"], capture_output=True).returncode:
        pytest.skip("cannot create a mount namespace")
    assert run_python(PRINT_CHILD_THREAD_COUNT, ONE_CPU_QUOTA_PREFIX) == "1 1"
    assert run_python(PRINT_CHILD_THREAD_COUNT, ONE_CPU_QUOTA_PREFIX, OMP_NUM_THREADS="3") == "3 1"


def test_sighup_stays_ignored_under_nohup():
    code = (
        "import signal, server.process; server.process.interrupt_on_signals(); "
        "signal.raise_signal(signal.SIGHUP); print('running')"
    )
    assert run_python(code, ["nohup"]) == "running"
