"""A soak test of a server at capacity, with streams, files, dropped connections and rejections.

    python -m benchmarks.soak "--model M --max-streams 2080" MANIFEST STREAMS SECONDS PLOT.png

STREAMS live streams and 8 upload clients run throughout, while 40 more clients repeatedly send
audio and drop their connections, and 10 flood the server, send slowly, or read late or never.
Halfway, STREAMS more streams try to connect, and then a 3-hour file is uploaded.
"""

import asyncio
import contextlib
import io
import json
import random
import sys
import time
from collections import defaultdict
from pathlib import Path

import aiohttp
import matplotlib.pyplot as plt
import numpy as np
import soundfile

from benchmarks.misbehaving_clients import MisbehavingClients
from benchmarks.serve_and_load import KEEL_COMMAND, print_json, run_server, scrape_metrics, to_mib
from models.types import SAMPLE_RATE

DISCONNECTING_CLIENT_COUNT = 40
UPLOAD_CLIENT_COUNT = 8
LONG_FILE_SECONDS = 3 * 3600
STREAM_CLOSE_TIMEOUT_SECONDS = 120
AUDIO_INPUT_CONFIG = {
    "format": {"type": "audio/pcm", "rate": SAMPLE_RATE},
    "turn_detection": {"type": "server_vad"},
}


class SoakTest:
    def __init__(self, url, manifest, session):
        self.url = url
        self.manifest = manifest
        self.session = session
        self.durations = defaultdict(list)  # in seconds, by type of operation
        self.snapshots = []  # of the metrics, with `time` in seconds since the start
        self.start_time = time.monotonic()
        entries = map(json.loads, manifest.read_bytes().splitlines())
        longest_entry = max(entries, key=lambda entry: entry["seconds"])
        self.samples, _ = soundfile.read(manifest.parent / longest_entry["audio"], dtype="int16")
        self.misbehaving_clients = MisbehavingClients(url, self.samples.tobytes())

    async def run_bench(self, *flags):
        arguments = ["bench", self.manifest, "--url", self.url, "--json", *map(str, flags)]
        process = await asyncio.create_subprocess_exec(
            *KEEL_COMMAND, *arguments, stdout=asyncio.subprocess.PIPE
        )
        stdout, _ = await process.communicate()
        return json.loads(stdout)

    async def open_stream(self):
        """Return a websocket, or None if the server rejects the handshake."""
        start_time = time.monotonic()
        try:
            return await self.session.ws_connect(f"{self.url}/v1/realtime")
        except aiohttp.WSServerHandshakeError as error:
            self.durations[f"rejection_{error.status}"].append(time.monotonic() - start_time)
            return None

    async def run_disconnecting_client(self):
        while True:
            start_time = time.monotonic()
            if socket := await self.open_stream():
                session_config = {"audio": {"input": AUDIO_INPUT_CONFIG}}
                await socket.send_json({"type": "session.update", "session": session_config})
                await socket.send_bytes(self.samples[: random.randrange(3 * SAMPLE_RATE)].tobytes())
                await asyncio.sleep(random.random())
                socket._response.close()  # closes the TCP connection without a close frame
                self.durations["dropped_connection"].append(time.monotonic() - start_time)
            await asyncio.sleep(0.05)

    async def poll_health(self):
        while True:
            start_time = time.monotonic()
            async with self.session.get(f"{self.url}/health") as response:
                self.durations[f"health_{response.status}"].append(time.monotonic() - start_time)
            await asyncio.sleep(0.05)

    async def poll_metrics(self):
        while True:
            metrics = await asyncio.to_thread(scrape_metrics, self.url)
            self.snapshots.append(dict(metrics) | {"time": time.monotonic() - self.start_time})
            await asyncio.sleep(2)

    async def run_overload(self, stream_count, delay_seconds):
        await asyncio.sleep(delay_seconds)
        sockets = [await self.open_stream() for _ in range(stream_count)]
        await asyncio.gather(*(socket.close() for socket in sockets if socket))
        file = await asyncio.to_thread(self.encode_long_file)
        url, start_time = f"{self.url}/v1/audio/transcriptions", time.monotonic()
        async with self.session.post(url, data={"file": file}) as response:
            word_count = len((await response.json())["text"].split())
        elapsed_seconds = round(time.monotonic() - start_time, 1)
        return {"three_hour_file_seconds": elapsed_seconds, "words": word_count}

    def encode_long_file(self):
        samples = np.resize(np.pad(self.samples, (0, SAMPLE_RATE)), LONG_FILE_SECONDS * SAMPLE_RATE)
        file = io.BytesIO()
        soundfile.write(file, samples, SAMPLE_RATE, format="WAV")
        file.seek(0)
        return file


async def run_soak_test(url, manifest, stream_count, duration_seconds):
    """Return the finished SoakTest, and the reports of the streams, uploads and overload."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        soak = SoakTest(url, manifest, session)
        background_tasks = asyncio.gather(
            soak.poll_health(),
            soak.poll_metrics(),
            soak.misbehaving_clients.run(),
            *(soak.run_disconnecting_client() for _ in range(DISCONNECTING_CLIENT_COUNT)),
        )
        reports = await asyncio.gather(
            soak.run_bench("--streams", stream_count, "--seconds", duration_seconds, "--binary"),
            soak.run_bench("--clients", UPLOAD_CLIENT_COUNT, "--seconds", duration_seconds),
            soak.run_overload(stream_count, delay_seconds=duration_seconds / 2),
        )
        background_tasks.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await background_tasks
    return soak, reports


def scrape_final_metrics(url):
    """Wait for the streams to close, since a flood outlives its client in the socket's buffers."""
    deadline = time.monotonic() + STREAM_CLOSE_TIMEOUT_SECONDS
    while scrape_metrics(url)["keel_streams_active"] and time.monotonic() < deadline:
        time.sleep(1)
    time.sleep(1)  # for the steps in flight to release their slots
    return scrape_metrics(url)


def print_summary(durations, snapshots):
    for name, seconds in durations.items():
        percentiles_ms = (np.percentile(seconds, [50, 99, 100]) * 1000).round(1)
        print(name, len(seconds), "p50, p99, max ms:", percentiles_ms)
    subsampled = snapshots[:: 1 + len(snapshots) // 16]
    for name in ("device_memory", "device_free", "process_rss"):
        print(name, "MiB:", [to_mib(snapshot[f"keel_{name}_bytes"]) for snapshot in subsampled])
    for name in ("graph_captures_total", "slots_in_use", "engine_restarts_total"):
        print(name, "first and last:", snapshots[0][f"keel_{name}"], snapshots[-1][f"keel_{name}"])


def save_plot(snapshots, path):
    def get_series(name):
        return np.array([snapshot[name] for snapshot in snapshots])

    series_by_title = {
        "Device memory, GiB": get_series("keel_device_memory_bytes") / 2**30,
        "Host RSS, GiB": get_series("keel_process_rss_bytes") / 2**30,
        "Live streams": get_series("keel_streams_active"),
    }
    figure, panels = plt.subplots(3, sharex=True, figsize=(7, 5), layout="constrained")
    for panel, (title, values) in zip(panels, series_by_title.items()):
        panel.plot(get_series("time") / 60, values)
        panel.set(ylim=(0, 1.2 * max(values)))
        panel.set_title(title, loc="left", fontsize=10)
    panels[-1].set_xlabel("Minutes")
    figure.savefig(path, dpi=110)


def main(serve_flags, manifest, stream_count, duration_seconds, plot_path):
    with run_server(serve_flags) as server:
        soak, reports = asyncio.run(
            run_soak_test(server.url, Path(manifest), int(stream_count), int(duration_seconds))
        )
        final_snapshot = scrape_final_metrics(server.url)
    for report in reports:
        print_json(report)
    print_json(dict(sorted(soak.misbehaving_clients.counts.items())))
    print_summary(soak.durations, [*soak.snapshots, final_snapshot])
    save_plot(soak.snapshots, plot_path)


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    main(*sys.argv[1:])
