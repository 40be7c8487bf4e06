"""Measures the effect of keyword boosting on names and on WER.

    python -m benchmarks.keywords speech [KEYWORD_WEIGHT] [CHECKPOINT]
    python -m benchmarks.keywords noise [KEYWORD_WEIGHT] [NOISE_SAMPLES_PER_CLIP]

`speech` transcribes the English recordings under KEEL_TEST_DATA, by default with Parakeet.
`noise` transcribes the test clips in white noise, with the English Nemotron test checkpoint.
"""

import sys
from collections import Counter
from statistics import mean

from cuda_cache.cuda import open_device
from server.commands.bench.wer import compute_wer
from tests.support.data import (
    add_noise,
    get_test_checkpoint,
    load_speech_clips,
    load_test_clips,
    normalize_words,
)
from tests.support.model_harness import ModelHarness

SNRS_DB = (9, 6, 3)
# The names of people and places in the references. A language model labelled them, without seeing
# any transcript.
SPOKEN_NAMES = (
    *("Helstone", "Allah", "Zau al-Makan", "Nuzhat al-Zaman", "Zarathustra", "Anthony Lattimer"),
    *("Moses", "Joseph", "Ephraim", "Manasseh", "Benjamin", "Judah", "Israel", "Sherburn", "Fish"),
    *("Gryce", "France", "Polly", "Sancho", "Newberg", "Delmonico", "Warner", "d'Avrigny"),
    *("Villefort", "Sintra", "Byron", "Marianas"),
)
UNSPOKEN_NAMES = (
    *("Siobhan", "Kowalski", "Nakamura", "Okonkwo", "Thaddeus", "Marguerite", "Heathcliff"),
    *("Winslow", "Anneliese", "Bartholomew", "Castellano", "Dmitri", "Fairbanks", "Loughborough"),
    "Theodora",
)
CLIP_SUBSETS = {"even": slice(0, None, 2), "odd": slice(1, None, 2), "all": slice(None)}


def find_names(text):
    """Return the listed names that `text` contains as whole words, in any case.

    A name may be followed by a possessive "'s".
    """
    words = " ".join(normalize_words(text) + normalize_words(text.lower().replace("'s", "")))
    return {
        name
        for name in SPOKEN_NAMES + UNSPOKEN_NAMES
        if f" {' '.join(normalize_words(name))} " in f" {words} "
    }


def print_name_errors(label, pairs):
    """Print the WER and the name errors of (reference, hypothesis) `pairs`."""
    spoken_count, missed, inserted = 0, [], []
    for reference, hypothesis in pairs:
        expected, actual = find_names(reference), find_names(hypothesis)
        spoken_count += len(expected)
        missed += sorted(expected - actual)
        inserted += sorted(actual - expected)
    print(
        f"{label}: WER {compute_wer(Counter(pairs), 'en'):.2%}, "
        f"missed {len(missed)} of {spoken_count} {missed}, inserted {len(inserted)} {inserted}"
    )


def benchmark_speech(keyword_weight=1, checkpoint="nvidia/parakeet-tdt-0.6b-v3"):
    harness = ModelHarness(checkpoint, open_device("auto"), keyword_weight=keyword_weight)
    clips = load_speech_clips()
    keyword_lists = {"none": (), "spoken": SPOKEN_NAMES, "unspoken": UNSPOKEN_NAMES}
    for list_name, keywords in keyword_lists.items():
        pairs = [
            (clip.text, harness.transcribe_files([clip.samples], keywords=keywords)[0].text)
            for clip in clips
        ]
        for subset_name, subset in CLIP_SUBSETS.items():
            print_name_errors(f"{list_name} keywords, {subset_name}", pairs[subset])


def measure_wer_percent(harness, references, recordings, keyword_lists):
    hypotheses = [
        harness.transcribe_files([samples], keywords=tuple(keywords))[0].text
        for samples, keywords in zip(recordings, keyword_lists)
    ]
    return 100 * compute_wer(Counter(zip(references, hypotheses)))


def print_wer_change(label, baseline_wer, boosted_wer):
    reduction = 1 - boosted_wer / baseline_wer
    print(f"{label}: {baseline_wer:.1f}% to {boosted_wer:.1f}%, {reduction:.0%} fewer errors")


def report_unspoken_keywords(harness, clips):
    references = [clip.text for clip in clips]
    all_words = {word for text in references for word in normalize_words(text)}
    unspoken_words = [all_words - set(normalize_words(text)) for text in references]
    wer = measure_wer_percent(harness, references, [clip.samples for clip in clips], unspoken_words)
    print(f"no noise, with every unspoken word as a keyword: {wer:.1f}%")


def report_spoken_keywords(harness, clips):
    references = [clip.text for clip in clips]
    no_keywords, spoken_words = [()] * len(clips), [normalize_words(text) for text in references]
    baseline_wers, boosted_wers = [], []
    for snr in SNRS_DB:
        recordings = [add_noise(clip.samples, snr, (snr, seed)) for seed, clip in enumerate(clips)]
        baseline_wers.append(measure_wer_percent(harness, references, recordings, no_keywords))
        boosted_wers.append(measure_wer_percent(harness, references, recordings, spoken_words))
        print_wer_change(f"{snr} dB", baseline_wers[-1], boosted_wers[-1])
    print_wer_change("mean", mean(baseline_wers), mean(boosted_wers))


def benchmark_noise(keyword_weight=1, noise_samples_per_clip=8):
    checkpoint = get_test_checkpoint("nemotron-en")
    harness = ModelHarness(checkpoint, open_device("auto"), keyword_weight=keyword_weight)
    clips = load_test_clips()
    report_unspoken_keywords(harness, clips)
    report_spoken_keywords(harness, clips * int(noise_samples_per_clip))


if __name__ == "__main__":
    {"speech": benchmark_speech, "noise": benchmark_noise}[sys.argv[1]](*sys.argv[2:])
