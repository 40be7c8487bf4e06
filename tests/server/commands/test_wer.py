import subprocess
import sys
from collections import Counter

import pytest

from server.commands.bench.wer import compute_wer, normalize_for_wer
from tests.support.data import load_test_clips, normalize_words


@pytest.mark.parametrize(
    ("reference", "transcript", "language", "expected"),
    [
        ("Mister Smith won't pay twenty five dollars.", "Mr. Smith will not pay $25", "en", 0),
        ("mister smith", "Mr. Smith", "en-GB", 0),
        ("mister smith", "Mr. Smith", "English", 0),
        ("mister smith", "Mr. Smith", None, 1 / 2),
        ("one two three four", "one five six four", "en", 2 / 4),
        ("golf one two", "golf one", "en", 1 / 3),
        ("Um zwei Uhr, bitte!", "zwei Uhr bitte", "de", 1 / 4),  # "um" is a filler only in English
        ("地癸玄九。", "地癸九九", "zh", 1 / 4),
        ("", "golf", "en", None),
    ],
)
def test_compute_wer_normalizes_by_language(reference, transcript, language, expected):
    assert compute_wer(Counter([(reference, transcript)]), language) == expected


def test_compute_wer_weights_pairs_by_count():
    assert compute_wer(Counter({("a b", "a b"): 3, ("a b", "a c d"): 1})) == 2 / 8


@pytest.mark.parametrize("language", ["en", None])
def test_normalize_for_wer_keeps_one_word_per_spoken_word_of_test_clips(language):
    text = " ".join(clip.text for clip in load_test_clips())
    assert len(normalize_for_wer(text, language).split()) == len(normalize_words(text))


def test_bench_imports_transformers_only_to_score_and_never_imports_torch():
    code = """
import sys
from server.commands.bench import report, runner, wer
print("transformers" in sys.modules)
wer.normalize_for_wer("one", "en")
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False"] * 2
