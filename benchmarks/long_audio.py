"""Memory, time and timestamp drift for an 18-minute file, a 3-hour file and an 8-hour stream.

    python -m benchmarks.long_audio "--model M" AUDIO

AUDIO is one sentence at 16 kHz with no pause inside. It is repeated with silence in between.
"""

import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import soundfile
from websockets.sync.client import connect

from benchmarks.serve_and_load import print_json, run_server, scrape_metrics, to_mib
from models.types import SAMPLE_RATE

GAP_SECONDS = 2
SESSION_CONFIG = {
    "audio": {"input": {"format": {"type": "audio/pcm", "rate": SAMPLE_RATE}}},
    "include": ["item.input_audio_transcription.words"],
}


def get_rss_mib(url):
    return to_mib(scrape_metrics(url)["keel_process_rss_bytes"])


def measure_long_file(url, samples, minutes):
    """Upload `samples` repeated for `minutes`, and return the time and the peak memory."""
    repeat_count = minutes * 60 * SAMPLE_RATE // len(samples)
    with tempfile.TemporaryFile() as file, ThreadPoolExecutor() as executor:
        soundfile.write(file, np.tile(samples, repeat_count), SAMPLE_RATE, format="WAV")
        start_time, peak_mib = time.monotonic(), 0
        future = executor.submit(
            httpx.post, f"{url}/v1/audio/transcriptions", files={"file": file}, timeout=None
        )
        while not future.done():
            peak_mib = max(peak_mib, get_rss_mib(url))
            time.sleep(0.2)
    return {
        "minutes": minutes,
        "seconds": round(time.monotonic() - start_time, 1),
        "peak_mib": peak_mib,
        "words_each": len(future.result().json()["text"].split()) / repeat_count,
    }


def measure_long_stream(url, samples, hours):
    """Stream `samples` repeated for `hours`, and return memory and timestamp offset by hour."""
    turns_per_hour = 3600 * SAMPLE_RATE // len(samples)

    def send_audio():
        socket.send(json.dumps({"type": "session.update", "session": SESSION_CONFIG}))
        for _ in range(turns_per_hour * hours):
            socket.send(samples.tobytes())

    first_word_offsets, mib_by_hour = [], []
    websocket_url = f"{url.replace('http', 'ws')}/v1/realtime"
    with connect(websocket_url, max_queue=None, ping_interval=None) as socket:
        threading.Thread(target=send_audio, daemon=True).start()
        while len(first_word_offsets) < turns_per_hour * hours:
            if words := json.loads(socket.recv(timeout=60)).get("words"):
                turn_start_seconds = len(first_word_offsets) * len(samples) / SAMPLE_RATE
                first_word_offsets.append(words[0]["start"] - turn_start_seconds)
                if len(first_word_offsets) % turns_per_hour == 0:
                    mib_by_hour.append(get_rss_mib(url))
    offset_by_hour = np.median(np.reshape(first_word_offsets, (hours, -1)), axis=1)
    return {
        "mib_by_hour": mib_by_hour,
        "first_word_offset_by_hour": offset_by_hour.round(2).tolist(),
    }


def main(serve_flags, audio_path):
    sentence, _ = soundfile.read(audio_path, dtype="int16")
    samples = np.pad(sentence, (0, GAP_SECONDS * SAMPLE_RATE))
    with run_server(serve_flags) as server:
        for minutes in (18, 180):
            print_json(measure_long_file(server.url, samples, minutes))
        print_json(measure_long_stream(server.url, samples, hours=8))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
