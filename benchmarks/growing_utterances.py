"""Clients that upload their whole utterance again every second, as dictation programs do.

    python -m benchmarks.growing_utterances "--model M" AUDIO LANGUAGE 8x10 256x3

`8x10` is 8 clients for 10 sweeps. In a sweep, each client's utterance grows from 1 s to 8 s. The
lengths are random, so the memory of a server that caches by input shape grows without bound.
"""

import asyncio
import io
import random
import sys
import time
from dataclasses import dataclass

import aiohttp
import numpy as np
import soundfile

from benchmarks.serve_and_load import print_json, run_server, scrape_metrics, to_mib

MAX_UTTERANCE_SECONDS = 8


@dataclass(frozen=True, kw_only=True)
class Workload:
    url: str
    samples: np.ndarray
    sample_rate: int
    language: str


async def upload_samples(session, workload, samples):
    """Return the latency in seconds, and the transcript or None if the request failed."""
    file = io.BytesIO()
    soundfile.write(file, samples, workload.sample_rate, format="WAV")
    form = aiohttp.FormData({"language": workload.language})
    form.add_field("file", file.getvalue(), filename="utterance.wav")
    send_time = time.monotonic()
    async with session.post(f"{workload.url}/v1/audio/transcriptions", data=form) as response:
        transcript = (await response.json()).get("text")
    return time.monotonic() - send_time, transcript


async def run_client(session, workload):
    start_time = time.monotonic() + random.random()
    max_sample_count = (MAX_UTTERANCE_SECONDS + 1) * workload.sample_rate
    offset = random.randrange(len(workload.samples) - max_sample_count)
    results = []
    for second in range(MAX_UTTERANCE_SECONDS):
        await asyncio.sleep(start_time + second - time.monotonic())
        sample_count = int((second + random.uniform(0.9, 1.1)) * workload.sample_rate)
        samples = workload.samples[offset : offset + sample_count]
        results.append(await upload_samples(session, workload, samples))
    return results


async def run_sweep(workload, client_count):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        clients = (run_client(session, workload) for _ in range(client_count))
        results_by_client = await asyncio.gather(*clients)
    return [result for results in results_by_client for result in results]


def measure_sweeps(workload, client_count, sweep_count):
    initial_metrics = scrape_metrics(workload.url)
    results, snapshots = [], []
    for _ in range(sweep_count):
        results += asyncio.run(run_sweep(workload, client_count))
        snapshots.append(scrape_metrics(workload.url))
    latencies, transcripts = zip(*results)
    return {
        "clients": client_count,
        "requests": len(results),
        "failed": transcripts.count(None),
        "empty": transcripts.count(""),
        "p50_p99_ms": (np.percentile(latencies, [50, 99]) * 1000).round().tolist(),
        "captures": (snapshots[-1] - initial_metrics)["keel_graph_captures_total"],
        "device_mib": [to_mib(snapshot["keel_device_memory_bytes"]) for snapshot in snapshots],
        "driver_free_mib": [to_mib(snapshot["keel_device_free_bytes"]) for snapshot in snapshots],
    }


def main(serve_flags, audio_path, language, *sweep_specs):
    random.seed(0)
    samples, sample_rate = soundfile.read(audio_path, dtype="int16")
    with run_server(serve_flags) as server:
        workload = Workload(
            url=server.url, samples=samples, sample_rate=sample_rate, language=language
        )
        for spec in sweep_specs:
            client_count, sweep_count = map(int, spec.split("x"))
            print_json(measure_sweeps(workload, client_count, sweep_count))


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
