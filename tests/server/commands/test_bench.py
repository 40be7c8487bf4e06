import json

import pytest

from server.commands.bench.clips import get_common_language, load_clips
from tests.server.commands.keel_process import run_keel
from tests.support.data import load_test_clips


def run_bench(server, input_path, *flags):
    """Return the exit code and the JSON report."""
    result = run_keel(
        "bench", input_path, "--url", server.url, "--model=nemotron-en", "--json", *flags
    )
    return result.returncode, json.loads(result.stdout)


def write_manifest(directory, entries):
    path = directory / "clips.jsonl"
    path.write_text("\n".join(map(json.dumps, entries)))
    return path


@pytest.mark.parametrize(
    "flags", [["--clients=2"], ["--streams=2", "--binary"], ["--streams=2", "--vad"]]
)
def test_bench_reports_wer_and_audio_duration(server, tmp_path, flags):
    # The two clips have five words, and the replacement makes one reference word wrong.
    entries = [
        {"audio": str(clip.path), "text": clip.text.replace("kilo", "golf")}
        for clip in load_test_clips()[:2]
    ]
    initial_seconds = server.get_metric("keel_audio_seconds_total")
    exit_code, report = run_bench(server, write_manifest(tmp_path, entries), *flags)
    assert (exit_code, report["wer_percent"], report["failures"]) == (0, 20.0, {})
    processed_seconds = server.get_metric("keel_audio_seconds_total") - initial_seconds
    assert report["audio_seconds"] == pytest.approx(processed_seconds, abs=0.1)
    if "--streams=2" in flags:
        assert report["lag_ms"]["n"] >= 2


def test_bench_normalizes_english_references(server, tmp_path):
    clip = load_test_clips()[4]
    assert "nine nine" in clip.text
    entry = {"audio": str(clip.path), "text": clip.text.replace("nine nine", "99")}
    _, report = run_bench(server, write_manifest(tmp_path, [entry | {"language": "en"}]))
    assert report["wer_percent"] == 0


def test_bench_counts_rejected_streams_as_failures(server):
    exit_code, report = run_bench(server, load_test_clips()[0].path, "--streams=10")
    assert (exit_code, report["failures"]) == (1, {"HTTP 429": 2})


@pytest.mark.parametrize(
    ("forced_language", "expected_texts", "expected_language"),
    [(None, ["yes", "ja"], None), ("de", ["ja"], "de"), ("zh", ["是"], "zh")],
)
def test_load_clips_selects_references_by_language(
    tmp_path, forced_language, expected_texts, expected_language
):
    audio = str(load_test_clips()[0].path)
    entries = [
        {"audio": audio, "language": "en", "text": "yes", "text_zh": "是"},
        {"audio": audio, "language": "de", "text": "ja"},
    ]
    clips = load_clips([write_manifest(tmp_path, entries)], forced_language)
    assert [clip.text for clip in clips] == expected_texts
    assert get_common_language(clips) == expected_language
