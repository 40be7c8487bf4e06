"""`POST /v1/audio/transcriptions` and `/v1/models`."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from models.types import SAMPLE_RATE
from tests.support.clients import encode_audio, encode_wav
from tests.support.data import (
    WHISPER_TINY,
    WHISPER_TINY_NAME,
    concatenate_clips,
    load_speech_clips,
    load_test_clips,
    make_silence,
    normalize_words,
)

TRANSFORMERS_WHISPER_TINY_WER = 0.153  # on `load_speech_clips()`


def transcribe_with_whisper(server, clip, **options):
    return server.openai.audio.transcriptions.create(file=clip.path, model="whisper-1", **options)


def test_model_list_starts_with_default_model(server):
    assert server.openai.models.list().data[0].id == WHISPER_TINY_NAME
    assert server.openai.models.retrieve(WHISPER_TINY_NAME).id == WHISPER_TINY_NAME


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp3", "libmp3lame"),
        ("mp4", "aac"),
        ("webm", "libopus"),
        ("ogg", "flac"),
        ("wav", "pcm_f32le"),
    ],
)
def test_container_format_is_detected_from_content(server, container, codec):
    clip = load_test_clips()[4]
    response = server.post(encode_audio(clip.samples, container, codec), model="nemotron-en")
    assert normalize_words(response.json()["text"]) == normalize_words(clip.text)


def test_every_response_format_contains_same_words(server):
    def transcribe_clip(**options):
        return transcribe_with_whisper(server, clip, **options)

    clip = load_test_clips()[10]
    text = transcribe_clip().text
    verbose = transcribe_clip(response_format="verbose_json", timestamp_granularities=["word"])
    *deltas, done = transcribe_clip(stream=True)
    assert transcribe_clip(response_format="text") == text + "\n"
    assert verbose.text == "".join(segment.text for segment in verbose.segments) == text
    assert " ".join(word.word for word in verbose.words) == text
    assert "".join(event.delta for event in deltas) == done.text == text
    assert verbose.language == "english"
    assert verbose.duration == round(len(clip.samples) / SAMPLE_RATE, 3)
    for response_format, header_line_count in (("srt", 2), ("vtt", 1)):
        subtitles = transcribe_clip(response_format=response_format)
        cues = subtitles.removeprefix("WEBVTT").strip().split("\n\n")
        text_lines = [line for cue in cues for line in cue.split("\n")[header_line_count:]]
        assert " ".join(text_lines) == text
        assert len(cues) > 1


@pytest.mark.parametrize("model", ["nemotron-en", "nemotron-3.5"])
def test_long_file_keeps_every_word_and_timestamp(server, model):
    clips = load_test_clips()[:10] * 8
    samples, clip_offsets = concatenate_clips(clips)
    fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    body = server.post(encode_wav(samples), model=model, **fields).json()
    expected_words = [
        (text, offset + start, offset + end)
        for clip, offset in zip(clips, clip_offsets)
        for text, start, end in clip.entry["words"]
    ]
    assert body["duration"] > 300
    # The test checkpoints occasionally insert a word, also in transformers, so the expected words
    # are matched as a subsequence.
    remaining_words = iter(body["words"])
    for text, start, end in expected_words:
        assert any(
            normalize_words(word["word"]) == [text] and start - 0.1 <= word["start"] <= end + 0.4
            for word in remaining_words
        )
    assert len(body["words"]) <= 1.01 * len(expected_words)


def test_long_file_streams_one_delta_per_chunk(server):
    clips = load_test_clips()[:10] * 3
    audio = encode_wav(concatenate_clips(clips)[0])
    events = server.post(audio, model="nemotron-en", stream="true").text.split("\n\n")
    *deltas, done = [
        json.loads(event.removeprefix("data: ")) for event in events if event.startswith("data: {")
    ]
    assert len(deltas) >= 4
    assert "".join(delta["delta"] for delta in deltas) == done["text"]
    assert normalize_words(done["text"]) == normalize_words(" ".join(clip.text for clip in clips))


def test_concurrent_requests_for_different_models_get_their_own_transcripts(server):
    variants = [("nemotron-en", "English", "text"), ("nemotron-3.5", "zh", "text_zh")]

    def check_transcript(index, clip):
        model, language, text_key = variants[index % len(variants)]
        text = server.post(clip.path.read_bytes(), model=model, language=language).json()["text"]
        assert normalize_words(text) == normalize_words(clip.entry[text_key])

    clips = load_test_clips()[:11] * 4
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(check_transcript, range(len(clips)), clips))


def test_whisper_tiny_wer_is_within_one_point_of_transformers(server):
    import jiwer
    import transformers

    def transcribe_clip(clip):
        return server.post(clip.path.read_bytes(), language="en").json()["text"]

    clips = load_speech_clips()
    tokenizer = transformers.WhisperTokenizer.from_pretrained(WHISPER_TINY)
    with ThreadPoolExecutor(8) as pool:
        hypotheses = [tokenizer.normalize(text) for text in pool.map(transcribe_clip, clips)]
    wer = jiwer.wer([tokenizer.normalize(clip.text) for clip in clips], hypotheses)
    print(f"WER {wer:.2%}")
    assert wer <= TRANSFORMERS_WHISPER_TINY_WER + 0.01


@pytest.mark.parametrize("response_format", ["json", "verbose_json"])
def test_silent_file_gives_empty_text(server, response_format):
    response = server.post(encode_wav(make_silence(2)), response_format=response_format)
    assert response.json()["text"] == ""


@pytest.mark.parametrize(
    ("fields", "expected_status", "expected_param", "expected_substring"),
    [
        ({"model": "../etc"}, 404, "model", WHISPER_TINY_NAME),
        ({"language": "tlh"}, 400, "language", "de, el, en"),
        ({"response_format": "diarized_json"}, 400, "response_format", "'verbose_json'"),
        ({"timestamp_granularities[]": "letter"}, 400, "timestamp_granularities", "'word'"),
        ({"temperature": "hot"}, 400, "temperature", "number"),
        ({"prompt": "a" * 16_001}, 400, "prompt", "16000"),
    ],
)
def test_invalid_field_is_named_in_error(
    server, fields, expected_status, expected_param, expected_substring
):
    response = server.post(encode_wav(make_silence(1)), **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (expected_status, expected_param)
    assert expected_substring in error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("content", "expected_reason"),
    [
        (b"", "is empty"),
        (b"this is not audio\n" * 99, "not in a known audio format"),
        (b"P5\n2 2\n255\n\0\0\0\0", "no audio stream"),
        (encode_wav(make_silence(0)).getvalue(), "no audio samples"),
    ],
    ids=["empty", "text", "image", "header"],
)
def test_invalid_file_gets_400_with_reason(server, content, expected_reason, stream):
    with pytest.raises(openai.BadRequestError, match=expected_reason):
        server.openai.audio.transcriptions.create(
            file=io.BytesIO(content), model=WHISPER_TINY_NAME, stream=stream
        )


def test_unknown_and_empty_fields_are_ignored(server):
    fields = {"known_speaker_names[]": "a", "chunking_strategy[type]": "server_vad", "language": ""}
    assert server.post(encode_wav(make_silence(1)), **fields).status_code == 200


def test_malformed_requests_get_standard_error_body(server):
    path = "/v1/audio/transcriptions"
    multipart_headers = {"Content-Type": "multipart/form-data; boundary=x"}
    responses = [
        server.http.post(path, json={"file": "a.wav"}),
        server.http.post(path, data={"file": "a.wav"}),
        server.http.post(path, content=b"--y\r\n\r\n", headers=multipart_headers),
        server.http.get(path),
        server.http.get("/v2"),
    ]
    assert [response.status_code for response in responses] == [400, 400, 400, 405, 404]
    for response in responses:
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_confidence_fields_derive_from_token_logprobs(server):
    # whisper-tiny recognises nearly every word of the first clip, and few of the second.
    easy_clip, hard_clip = load_test_clips()[8], load_test_clips()[4]
    verbose_options = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    easy_verbose = transcribe_with_whisper(server, easy_clip, **verbose_options)
    hard_verbose = transcribe_with_whisper(server, hard_clip, **verbose_options)
    response = transcribe_with_whisper(server, easy_clip, include=["logprobs"])
    *_, done = transcribe_with_whisper(server, easy_clip, include=["logprobs"], stream=True)

    token_bytes = b"".join(bytes(map(int, entry.bytes)) for entry in response.logprobs)
    assert token_bytes.decode().strip() == response.text
    assert [entry.token for entry in done.logprobs] == [entry.token for entry in response.logprobs]
    mean_logprob = sum(entry.logprob for entry in response.logprobs) / len(response.logprobs)
    easy_segment, hard_segment = easy_verbose.segments[0], hard_verbose.segments[0]
    assert easy_segment.avg_logprob == pytest.approx(mean_logprob, abs=0.01)
    assert hard_segment.avg_logprob < easy_segment.avg_logprob
    assert 0 < easy_segment.no_speech_prob < 0.5
    assert all(0 < word.probability <= 1 for word in easy_verbose.words)
