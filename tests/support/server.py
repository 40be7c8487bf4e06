"""Runs `keel serve` as a subprocess on a free port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

KEEL_COMMAND = [sys.executable, "-m", "server"]
FAULT_INJECTION_DIRECTORY = Path(__file__).parents[1] / "faults" / "fault_injection"


def make_fault_injection_env():
    """Return an environment in which the server loads the hooks in FAULT_INJECTION_DIRECTORY."""
    paths = [str(FAULT_INJECTION_DIRECTORY), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def wait_until(condition, timeout=30, interval=0.05):
    """Poll `condition` every `interval` seconds, and return its first true result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after timeout={timeout} s"
        time.sleep(interval)
    return result


class Server:
    """A server process. Entering the context waits until it is healthy, and exiting stops it.

    `key` is the API key, and `settings` are written to its YAML configuration file. Inside the
    context, `url` is its address, and `http` and `openai` are authenticated clients.
    """

    def __init__(self, *models, port=0, key=None, env=None, **settings):
        self.key = key
        self._temporary_directory = tempfile.TemporaryDirectory()
        self._log_path = Path(self._temporary_directory.name) / "log"
        config_path = Path(self._temporary_directory.name) / "keel.yaml"
        config_path.write_text("".join(f"{name}: {value}\n" for name, value in settings.items()))
        command = [*KEEL_COMMAND, "serve", f"--port={port}", f"--config={config_path}"]
        command += [f"--model={model}" for model in models]
        if key:
            command.append(f"--api-key={key}")
        with self._log_path.open("w") as log_file:
            self.process = subprocess.Popen(command, stderr=log_file, env=env)

    def __enter__(self):
        try:
            self.url = wait_until(self._find_url_in_log, timeout=180)
            headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
            self.http = httpx.Client(
                base_url=self.url, headers=headers, timeout=120, trust_env=False
            )
            self.openai = openai.OpenAI(
                base_url=f"{self.url}/v1", api_key=self.key or "-", max_retries=0
            )
            wait_until(self.is_healthy)
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(60)
        print(self.log)
        self._temporary_directory.cleanup()

    def _find_url_in_log(self):
        assert self.process.poll() is None, self.log
        match = re.search(r"Ready at (\S+)", self.log)
        return match[1] if match else None

    @property
    def log(self):
        return self._log_path.read_text()

    def is_healthy(self):
        return self.http.get("/health").status_code == 200

    def post(self, file, **fields):
        """Upload `file` for transcription with the form `fields`, and return the response."""
        return self.http.post(
            "/v1/audio/transcriptions", files={"file": ("upload", file)}, data=fields
        )

    def get_metric_samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def get_metric(self, name):
        """Return the sum of the metric `name` over all its labels."""
        values = [sample.value for sample in self.get_metric_samples() if sample.name == name]
        assert values, f"/metrics has no sample with name={name!r}"
        return sum(values)

    def is_idle(self):
        """Return whether no stream, file or slot is in use."""
        metric_names = ("keel_streams_active", "keel_files_active", "keel_slots_in_use")
        return not any(map(self.get_metric, metric_names))

    def get_child_processes(self):
        """Return the engine and front-end processes, in the order in which they were started."""
        workers = filter(_is_worker_process, psutil.Process(self.process.pid).children())
        return sorted(workers, key=lambda worker: (worker.create_time(), worker.pid))

    def get_engine_process(self):
        """Return the child with the largest RSS, which is an engine because it loads the models."""
        return max(self.get_child_processes(), key=lambda child: child.memory_info().rss)


def _is_worker_process(process):
    try:
        return "spawn_main" in " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return False
