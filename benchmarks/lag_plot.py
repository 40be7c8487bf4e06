"""Plots latency against stream count, from the saved output of `benchmarks.speed nemotron`.

python -m benchmarks.lag_plot RESULTS_FILE PLOT.png
"""

import json
import re
import sys
from pathlib import Path

from matplotlib import pyplot as plt

P99_TARGET_MS = 100


def main(results_path, plot_path):
    lines = Path(results_path).read_text().splitlines()
    results = [json.loads(line) for line in lines if line.startswith("{")]
    rows = [row for row in results if re.fullmatch(r"[\d,]+ streams", row.get("row", ""))]
    stream_counts = [row["streams"] for row in rows]
    figure, axes = plt.subplots(figsize=(6.4, 3), layout="constrained")
    for percentile in ("p99", "p50"):
        latencies_ms = [row["lag_ms"][percentile] for row in rows]
        axes.plot(stream_counts, latencies_ms, "o-", label=percentile)
    axes.axhline(P99_TARGET_MS, color="grey", linestyle=":", label="target for p99")
    axes.set(xlabel="Live Nemotron streams, 160 ms chunks", ylabel="Lag, ms", xticks=stream_counts)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    figure.savefig(plot_path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
