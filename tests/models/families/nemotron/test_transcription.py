"""The trained test checkpoints must transcribe every word. A GPU uses graphs and 16 bits."""

import numpy as np
import pytest

from models.text.languages import UnsupportedLanguageError, resolve_language
from models.types import SAMPLE_RATE
from tests.support.data import get_test_checkpoint, load_test_clips, make_silence, normalize_words
from tests.support.model_harness import ModelHarness


@pytest.fixture(scope="module", params=["nemotron-en", "nemotron-3.5"])
def harness(request, device):
    return ModelHarness(get_test_checkpoint(request.param), device, max_streams=16)


@pytest.fixture(scope="module")
def multilingual_harness(device):
    return ModelHarness(get_test_checkpoint("nemotron-3.5"), device, max_streams=16)


@pytest.fixture(scope="module")
def clips():
    return load_test_clips()


def test_file_transcripts_are_exact_batched_and_unbatched(harness, clips):
    harness.fill_pools_with_nan()
    for clip, batched in zip(clips, harness.transcribe_files([clip.samples for clip in clips])):
        [unbatched] = harness.transcribe_files([clip.samples])
        assert normalize_words(batched.text) == normalize_words(clip.text)
        assert normalize_words(unbatched.text) == normalize_words(clip.text)
        assert "<" not in batched.text
        assert batched.language == "en"
    assert harness.count_rows_in_use() == 0


@pytest.mark.parametrize("seed", range(3))
def test_live_transcripts_are_exact_for_any_frame_size_and_batch(harness, clips, seed):
    harness.fill_pools_with_nan()
    rng = np.random.default_rng(seed)
    frame_sizes = rng.choice([161, 320, 1601, 2560, 9000, 10**6], len(clips))
    listeners = harness.transcribe_live([clip.samples for clip in clips], frame_sizes)
    for clip, listener in zip(clips, listeners):
        expected_words = normalize_words(clip.text)
        delta_words = [word for delta in listener.deltas for word in normalize_words(delta)]
        assert normalize_words(listener.final.text) == expected_words
        assert "".join(listener.deltas) == listener.final.text
        assert delta_words == expected_words
        assert listener.consumed == sorted(listener.consumed)
        assert listener.consumed[-1] <= len(clip.samples)
    assert harness.count_rows_in_use() == 0


def test_live_stream_sends_text_before_utterance_ends(harness, clips):
    stream = harness.open_stream(is_live=True)
    stream.feed(clips[-1].samples.tobytes())
    harness.run_until_idle()
    stream.close()
    sent_words = normalize_words("".join(stream.recording.deltas))
    expected_words = normalize_words(clips[-1].text)
    assert sent_words == expected_words[: len(sent_words)]
    assert len(sent_words) >= len(expected_words) - 2


def test_word_timestamps_are_within_reference_intervals(harness, clips):
    for clip, transcript in zip(clips, harness.transcribe_files([clip.samples for clip in clips])):
        for word, (_, start, end) in zip(transcript.words, clip.entry["words"], strict=True):
            assert start - 0.1 <= word.start < word.end <= end + 0.4


def test_streams_in_one_batch_use_their_own_language_prompts(multilingual_harness, clips):
    harness = multilingual_harness
    clips = clips[:11]  # in Chinese, transformers also makes errors on two of the longer clips
    languages = [("zh-CN", "en-US", None)[index % 3] for index in range(len(clips))]
    streams = [harness.open_stream(is_live=True, language=language) for language in languages]
    listeners = harness.feed_streams(streams, [clip.samples for clip in clips], [2560] * len(clips))
    for clip, language, listener in zip(clips, languages, listeners):
        is_chinese = language == "zh-CN"
        expected_text = clip.entry["text_zh" if is_chinese else "text"]
        assert normalize_words(listener.final.text) == normalize_words(expected_text)
        assert listener.final.language == ("zh" if is_chinese else "en")


def test_only_trained_locales_are_offered(multilingual_harness):
    aliases = multilingual_harness.model.info.language_aliases
    assert len(set(aliases.values())) == 40
    expected = {"no": "nb-NO", "norwegian": "nb-NO", "nn": "nn-NO", "es": "es-US", "zh-TW": "zh-CN"}
    assert {key: resolve_language(key, aliases, "test") for key in expected} == expected
    for untrained in ("sw", "bn-IN", "enGB"):
        with pytest.raises(UnsupportedLanguageError):
            resolve_language(untrained, aliases, "test")


def test_file_in_unlisted_language_is_transcribed_in_a_candidate(multilingual_harness, clips):
    harness, clip = multilingual_harness, clips[3]
    [listed] = harness.transcribe_files([clip.samples], candidate_languages=("zh-CN", "en-US"))
    assert (listed.text, listed.languages) == (clip.text, ("en",))

    locales = ("de-DE", "zh-CN", "fr-FR")
    [unlisted] = harness.transcribe_files([clip.samples], candidate_languages=locales)
    forced = [harness.transcribe_files([clip.samples], language=locale)[0] for locale in locales]
    scores = [np.mean([t.logprob for word in each.words for t in word.tokens]) for each in forced]
    assert unlisted == forced[np.argmax(scores)]
    assert harness.count_rows_in_use() == 0


def scale_to_peak(samples, decibels):
    return np.rint(samples * (32768 * 10 ** (decibels / 20) / abs(samples).max())).astype(np.int16)


def test_live_transcripts_are_exact_at_minus_50_decibels(harness, clips):
    clips = clips[:10]
    recordings = [
        np.concatenate([make_silence(index % 3), scale_to_peak(clip.samples, -50)])
        for index, clip in enumerate(clips)
    ]
    listeners = harness.transcribe_live(recordings, [2560, 320, 10**6, 9000, 1601] * 2)
    assert [normalize_words(listener.final.text) for listener in listeners] == [
        normalize_words(clip.text) for clip in clips
    ]


def record_encoder_input(harness, monkeypatch, samples, frame_size):
    """Return the windows that the encoder receives for one live stream, and those before gain."""
    gains, windows = harness.model.live_pipeline.slot_gains, []

    def record_windows(original, **arguments):
        windows.append((type(gains).amplify_windows(gains, original, **arguments), original))
        return windows[-1][0]

    monkeypatch.setattr(gains, "amplify_windows", record_windows)
    harness.transcribe_live([samples], [frame_size])
    return [np.concatenate(arrays) for arrays in zip(*windows)]


def test_live_gain_leaves_normal_speech_and_preceding_noise_unchanged(
    multilingual_harness, monkeypatch, clips
):
    noise = np.random.default_rng(0).normal(0, 30, 2 * SAMPLE_RATE).astype(np.int16)
    quiet_samples = scale_to_peak(clips[0].samples, -50)
    multilingual_harness.transcribe_live([quiet_samples], [2560])  # the slot's previous stream
    samples = np.concatenate([noise, clips[0].samples])
    amplified, original = record_encoder_input(multilingual_harness, monkeypatch, samples, 2560)
    assert np.array_equal(amplified, original)


def test_live_gain_is_independent_of_frame_size_and_does_not_clip(
    multilingual_harness, monkeypatch, clips
):
    quiet, normal = scale_to_peak(clips[3].samples, -50), clips[0].samples
    samples = np.concatenate([make_silence(1), quiet, normal])
    (amplified, original), (in_one_frame, _) = (
        record_encoder_input(multilingual_harness, monkeypatch, samples, frame_size)
        for frame_size in (700, len(samples))
    )
    assert np.array_equal(amplified, in_one_frame)
    peaks, original_peaks = abs(amplified).max(1), abs(original).max(1)
    is_quiet = np.maximum.accumulate(original_peaks) <= abs(quiet).max()
    assert 0.25 < peaks[is_quiet].max() / 32768 <= 0.3
    assert peaks.max() == original_peaks.max()


def test_beeps_produce_no_live_text_and_do_not_suppress_later_speech(harness, clips):
    clip, times = clips[3], np.arange(6 * SAMPLE_RATE) / SAMPLE_RATE
    beeps = np.where(times % 1 < 0.5, 8000 * np.sin(2 * np.pi * 440 * times), 0).astype(np.int16)
    recordings = [
        beeps,
        np.concatenate([make_silence(9), clip.samples]),
        np.concatenate([beeps, make_silence(1), clip.samples]),
    ]
    only_beeps, after_silence, after_beeps = harness.transcribe_live(recordings, [2560, 2560, 320])
    assert normalize_words(after_beeps.final.text)[-4:] == normalize_words(clip.text)
    assert (only_beeps.deltas, only_beeps.final.text) == ([], "")
    assert "".join(after_silence.deltas) == after_silence.final.text == clip.text
