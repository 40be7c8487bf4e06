"""Measures one model's rows of docs/performance.md, and then its peers on the same machine.

    KEEL_TEST_DATA=... python -m benchmarks.speed SUITE [PATTERN]

SUITE is nemotron, qwen, whisper, wide, cpu or parakeet.
Prints one JSON line for each row whose name matches PATTERN. Generated checkpoints and audio are
cached in the temporary directory. KEEL_PEER_PYTHON selects the interpreter that runs the peers.
"""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.inputs import prepare_input
from benchmarks.serve_and_load import measure_workloads, print_json, run_server
from server.commands.bench.wer import compute_wer


@dataclass(frozen=True, kw_only=True)
class ServerCase:
    """A server configuration and its rows. In any flags, `{name}` is a `prepare_input` name."""

    flags: str  # of `keel serve`, starting with the value of --model
    settings: dict = field(default_factory=dict)  # those that have no flag
    rows: dict  # row name -> flags of `keel bench`, or a tuple of them to run concurrently


PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
BINARY_STREAMS = "{clips} --binary --streams"
# Random weights emit no end token, so the token rate is capped at that of speech.
RANDOM_WEIGHTS_SETTINGS = {"max_tokens_per_second": 3.3, "retries": False}
SUITES = {
    "nemotron": [
        ServerCase(flags="{nemotron-en} --max-streams 1000", rows={
            "1,000 streams": f"{BINARY_STREAMS} 1000 --seconds 10",
            "2-minute files": "{120s} --clients 64 --seconds 6",
            "15 s file": "{15s} --seconds 1",
            "1-hour file": "{3600s} --seconds 2",
        }),
        ServerCase(flags="{nemotron-en} --max-streams 8000", rows={
            "4,000 streams": f"{BINARY_STREAMS} 4000 --seconds 8",
            "6,000 streams": f"{BINARY_STREAMS} 6000 --seconds 8",
            "8,000 streams": f"{BINARY_STREAMS} 8000 --seconds 60",
            "5,000 JSON streams with VAD": "{clips} --vad --streams 5000 --seconds 60",
        }),
        ServerCase(flags="{nemotron-en} --max-streams 4000 --chunk-ms 80", rows={
            "4,000 streams at 80 ms": f"{BINARY_STREAMS} 4000 --frame-ms 80 --seconds 60",
        }),
    ],
    "qwen": [
        ServerCase(flags="{qwen3-asr} --max-streams 1000", rows={
            "2-minute files": "{120s} --language zh --clients 128 --seconds 30",
            "15 s file": "{15s} --language zh --seconds 2",
            "1,000 streams": "{turns} --language zh --binary --streams 1000 --seconds 15",
        }),
    ],
    "whisper": [
        ServerCase(flags="{turbo}", settings=RANDOM_WEIGHTS_SETTINGS, rows={
            "30 s files": "{30s} --clients 256 --seconds 20",
        }),
    ],
    "wide": [
        ServerCase(flags="{nemotron-en} --max-streams 4000", rows={
            "20 ms frames": f"{BINARY_STREAMS} 1000 --frame-ms 20 --seconds 5",
            "G.711": "{clips} --g711 --vad --streams 4000 --seconds 8",
            "MP3": "{mp3} --clients 64 --seconds 3",
            "Opus": "{opus} --clients 64 --seconds 3",
            "word times": "{120s} --word-times --clients 64 --seconds 3",
            "SSE": "{120s} --sse --clients 64 --seconds 3",
            "2 s files": "{2s} --clients 128 --seconds 3",
            "streams and files": (
                f"{BINARY_STREAMS} 4000 --seconds 8", "{120s} --clients 8 --seconds 10"
            ),
        }),
        ServerCase(flags="{nemotron-3.5} --max-streams 8000", rows={
            "3.5 streams": f"{BINARY_STREAMS} 8000 --frame-ms 320 --seconds 10",
            "3.5 files": "{120s} --clients 64 --seconds 3",
        }),
        ServerCase(flags="{nemotron-en} --max-streams 800 --memory-limit 12GiB", rows={
            "12 GiB streams": f"{BINARY_STREAMS} 800 --seconds 5",
            "12 GiB files": "{120s} --clients 64 --seconds 3",
        }),
    ],
    "cpu": [
        ServerCase(flags="openai/whisper-base --device cpu", rows={
            "whisper-base": "{speech} --language en --clients 8",
        }),
        ServerCase(flags="{nemotron-en} --device cpu --max-streams 16", rows={
            f"Nemotron, {count} live": f"{BINARY_STREAMS} {count} --frame-ms 560 --seconds 20"
            for count in (4, 8, 12, 16)
        }),
        ServerCase(flags="{nemotron-en} --device cpu --precision 8 --max-streams 32", rows={
            f"Nemotron int8, {count} live": f"{BINARY_STREAMS} {count} --frame-ms 560 --seconds 20"
            for count in (8, 12, 16, 24, 32)
        }),
    ],
    "parakeet": [
        ServerCase(flags=f"{PARAKEET} --model openai/whisper-base --device cpu", rows={
            "default models": "{speech} --language en --clients 8",
        }),
    ],
}  # fmt: skip
PEER_ARGUMENTS = {
    "nemotron": "nemo",
    "qwen": "qwen {qwen3-asr} {15s}",
    "whisper": "whisper {turbo} {30s}",
    "parakeet": f"onnxruntime {PARAKEET} {{speech}}",
    "cpu": "faster_whisper openai/whisper-base {speech}",
}


def expand_inputs(flags):
    return re.sub(r"\{(.+?)\}", lambda match: str(prepare_input(match[1])), flags)


def run_case(case, pattern):
    """Measure the rows of `case` whose names match `pattern`, if there are any."""
    workloads_by_row = {
        name: [expand_inputs(flags) for flags in ([row] if isinstance(row, str) else row)]
        for name, row in case.rows.items()
        if re.search(pattern, name)
    }
    if not workloads_by_row:
        return
    with run_server(f"--model {expand_inputs(case.flags)}", **case.settings) as server:
        for name, workloads in workloads_by_row.items():
            print_json({"row": name} | measure_workloads(server, workloads))


def run_peer(arguments):
    """Run a peer and print its output, replacing its transcripts with their WER."""
    python = os.environ.get("KEEL_PEER_PYTHON", sys.executable)
    command = [python, "-m", "benchmarks.peers", *expand_inputs(arguments).split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if '"transcript_pairs"' not in line:
                print(line, end="", flush=True)
                continue
            results = json.loads(line)
            wer = compute_wer(Counter(map(tuple, results.pop("transcript_pairs"))), "en")
            print_json(results | {"wer_percent": round(100 * wer, 2)})


def main(suite, pattern=""):
    for case in SUITES[suite]:
        run_case(case, pattern)
    if suite in PEER_ARGUMENTS and re.search(pattern, "peers"):
        run_peer(PEER_ARGUMENTS[suite])


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in SUITES:
        sys.exit(__doc__)
    main(*sys.argv[1:])
