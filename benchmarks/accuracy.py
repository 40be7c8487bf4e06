"""Word error rate of a running server: clip by clip, joined into one file, and live through VAD.

    python -m benchmarks.accuracy URL MODEL MANIFEST [--minutes N] [--modes M]

It scores the manifest's English clips as published results do: with Whisper's English normalizer,
including its spelling table. Live audio is sent as fast as the server accepts it.
"""

import argparse
import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import jiwer
import numpy as np
import soundfile
from transformers import WhisperTokenizer
from websockets.sync.client import connect

from models.text.words import normalize_text
from models.types import SAMPLE_RATE

LANGUAGE = "en"
GAP_SECONDS = 0.8  # of silence after each clip in the joined audio
CONCURRENT_REQUESTS = 8


def load_clips(manifest, minutes):
    """Return the manifest's English entries, with `samples` and `padded_samples` added."""
    entries = map(json.loads, manifest.read_bytes().splitlines())
    clips = [entry for entry in entries if entry["language"] == LANGUAGE]
    for clip in clips:
        clip["samples"], _ = soundfile.read(manifest.parent / clip["audio"], dtype="int16")
        clip["padded_samples"] = np.pad(clip["samples"], (0, int(GAP_SECONDS * SAMPLE_RATE)))
    if not minutes:
        return clips
    mean_samples = np.mean([len(clip["padded_samples"]) for clip in clips])
    clip_count = int(minutes * 60 * SAMPLE_RATE / mean_samples)
    return list(np.random.default_rng(0).choice(clips, clip_count))


def transcribe_file(args, samples, **fields):
    file = io.BytesIO()
    soundfile.write(file, samples, SAMPLE_RATE, format="WAV")
    url = f"{args.url}/v1/audio/transcriptions"
    data = {"model": args.model, **fields}
    return httpx.post(url, files={"file": file}, data=data, timeout=None).json()


def transcribe_live(args, samples):
    def send_audio():
        session = {"audio": {"input": {"format": {"type": "audio/pcm", "rate": SAMPLE_RATE}}}}
        socket.send(json.dumps({"type": "session.update", "session": session}))
        for start in range(0, len(samples), SAMPLE_RATE):
            socket.send(samples[start : start + SAMPLE_RATE].tobytes())
        socket.send('{"type": "input_audio_buffer.clear"}')

    url = f"{args.url.replace('http', 'ws')}/v1/realtime?model={args.model}"
    event_types, transcripts = [], []
    with connect(url, max_queue=None, ping_interval=None) as socket:
        threading.Thread(target=send_audio, daemon=True).start()
        while "cleared" not in event_types or len(transcripts) < event_types.count("committed"):
            event = json.loads(socket.recv())
            event_types.append(event["type"].rpartition(".")[2])
            if "transcript" in event:
                transcripts.append(event["transcript"])
    return " ".join(transcripts)


def compute_timestamp_errors_ms(words, clips):
    """Return the median distance from a word's start time to the middle of the reference word,
    for the first and the last tenth of the correctly recognized words."""
    reference_words, midpoints, offset_seconds = [], [], 0
    for clip in clips:
        for text, start, end in clip["words"]:
            reference_words.append(text)
            midpoints.append(offset_seconds + (start + end) / 2)
        offset_seconds += len(clip["padded_samples"]) / SAMPLE_RATE
    # The WER normalizer may merge or split words, which would shift the indices.
    hypothesis = " ".join(normalize_text(word["word"]) for word in words)
    errors = [
        words[span.hyp_start_idx + index]["start"] - midpoints[span.ref_start_idx + index]
        for span in jiwer.process_words(" ".join(reference_words), hypothesis).alignments[0]
        if span.type == "equal"
        for index in range(span.ref_end_idx - span.ref_start_idx)
    ]
    tenths = np.array_split(np.abs(errors), 10)
    return [round(1000 * float(np.median(tenth))) for tenth in (tenths[0], tenths[-1])]


def run_mode(mode, args, clips, joined_samples):
    """Return the transcript of all clips, and any results that only this mode has."""
    if mode == "clips":
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as executor:
            responses = executor.map(lambda clip: transcribe_file(args, clip["samples"]), clips)
        return " ".join(response["text"] for response in responses), {}
    if mode == "times":
        fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
        response = transcribe_file(args, joined_samples, **fields)
        errors_ms = compute_timestamp_errors_ms(response["words"], clips)
        return response["text"], {"first_and_last_time_error_ms": errors_ms}
    if mode == "live":
        return transcribe_live(args, joined_samples), {}
    return transcribe_file(args, joined_samples)["text"], {}


def main(args):
    normalize = WhisperTokenizer.from_pretrained("openai/whisper-tiny").normalize
    clips = load_clips(args.manifest, args.minutes)
    joined_samples = np.concatenate([clip["padded_samples"] for clip in clips])
    reference = " ".join(clip["text"] for clip in clips)
    for mode in args.modes.split(","):
        start_time = time.monotonic()
        transcript, mode_results = run_mode(mode, args, clips, joined_samples)
        elapsed_seconds = time.monotonic() - start_time
        alignment = jiwer.process_words(normalize(reference), normalize(transcript))
        results = {
            mode: round(100 * alignment.wer, 2),
            "substitutions": alignment.substitutions,
            "deletions": alignment.deletions,
            "insertions": alignment.insertions,
            "audio_seconds": len(joined_samples) // SAMPLE_RATE,
            "seconds": round(elapsed_seconds),
        }
        print(json.dumps(results | mode_results), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--minutes", type=float, help="sample clips at random up to this duration")
    parser.add_argument("--modes", default="clips,joined,live", help="and `times`, for timestamps")
    main(parser.parse_args())
