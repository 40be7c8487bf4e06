"""Process setup and child spawning, shared by the supervisor, engines, front ends and commands."""

import contextlib
import gc
import importlib
import logging
import multiprocessing
import os
import resource
import signal
import threading
from multiprocessing.process import BaseProcess
from types import FrameType

import loky
import psutil

from server.ipc.shared_state import SPAWN_CONTEXT

# With its defaults, glibc unmaps every batch-sized buffer, and the next batch faults it in again.
MALLOC_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_ARENA_MAX": "2",
}
# How often an idle OpenMP thread polls for work before it sleeps. With libgomp's default of
# 300,000, it spins for a whole time slice while the thread that it waits for has no CPU.
OPENMP_SPIN_COUNT = 10_000
DRAIN_TIMEOUT_SECONDS = 25  # for in-flight requests to finish after a shutdown signal


def configure_logging(level: int = logging.INFO) -> None:
    """Log to stderr, with `level` for Keel's own packages."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("server", "models", "cuda_cache"):
        logging.getLogger(package).setLevel(level)


def interrupt_on_signals() -> None:
    """Raise KeyboardInterrupt on SIGINT, and with the signal's name on SIGTERM and SIGHUP.

    SIGINT is handled even in a shell's background job. SIGHUP stays ignored under nohup.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _raise_interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _raise_interrupt)


def _raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a closing terminal and its shell each send one
    raise KeyboardInterrupt(signal.Signals(signal_number).name)


def exit_on_next_signal() -> None:
    """Let SIGINT or SIGTERM end the process immediately, and ignore SIGHUP."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def get_usable_cpu_count() -> int:
    """Return the number of logical CPUs that the affinity mask and the container's quota allow."""
    return loky.cpu_count()


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files to the hard limit."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS rejects the hard limit that it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def freeze_gc() -> None:
    """Exclude existing objects from garbage collection, and collect less often.

    Call it after startup. A collection pauses every connection of the process.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(5000, 10, 10)


def spawn(module_name: str, *arguments: object) -> BaseProcess:
    """Run `main(*arguments)` of a module in a child process. Only the child imports the module."""
    for name, value in (MALLOC_ENVIRONMENT | _get_openmp_environment()).items():
        os.environ.setdefault(name, value)
    # Keeps the working directory off sys.path, where its files could shadow modules.
    os.environ["PYTHONSAFEPATH"] = "1"
    log_level = logging.getLogger("server").getEffectiveLevel()
    process = SPAWN_CONTEXT.Process(
        target=_run_child, args=(module_name, log_level, *arguments), name=module_name
    )
    process.start()
    return process


def _get_openmp_environment() -> dict[str, str]:
    """Return defaults for the thread pools of PyTorch and BLAS, which ignore a CPU quota."""
    cpu_count = get_usable_cpu_count()
    thread_count = min(cpu_count, psutil.cpu_count(logical=False) or cpu_count)
    environment = {"OMP_NUM_THREADS": str(thread_count)}
    if "OMP_WAIT_POLICY" not in os.environ:  # which GOMP_SPINCOUNT would override
        environment["GOMP_SPINCOUNT"] = str(OPENMP_SPIN_COUNT)
    return environment


def _run_child(module_name: str, log_level: int, *arguments: object) -> None:
    # A terminal signals the whole process group, but the parent controls the shutdown order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logging(log_level)
    gc.disable()  # imports allocate many objects and almost no garbage
    module = importlib.import_module(module_name)
    gc.freeze()
    gc.enable()
    module.main(*arguments)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
