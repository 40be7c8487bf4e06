"""Converts the deltas and final transcripts of a fake stream, with the real OpenCC tables."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.text.words import WordBuilder
from models.types import ChineseScript, DecodeOptions, Token, Transcript
from server.engine.script_conversion import add_script_conversion
from tests.support.model_harness import RecordingListener

MIXED_TEXT = "他的发型和發展，干擾了 GPS 里面的皇后"


def make_transcript(text):
    """Return a transcript with one token for each byte of `text`."""
    builder = WordBuilder()
    for byte in text.encode():
        builder.add(byte, bytes([byte]), -0.1, 0.0, 1.0)
    return Transcript(words=builder.words, language="zh")


def run_stream(script, deltas, final_text):
    recording = RecordingListener()
    listener = add_script_conversion(recording, DecodeOptions(chinese_script=script))
    for delta in deltas:
        listener.on_text(delta, 0)
    listener.on_final(make_transcript(final_text))
    return recording


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (None, MIXED_TEXT),
        (ChineseScript.SIMPLIFIED, "他的发型和发展，干扰了 GPS 里面的皇后"),
        (ChineseScript.TAIWAN, "他的髮型和發展，干擾了 GPS 裡面的皇后"),
        (ChineseScript.HONG_KONG, "他的髮型和發展，干擾了 GPS 裏面的皇后"),
    ],
)
def test_words_tokens_and_single_character_deltas_are_converted_by_phrase(script, expected):
    assert run_stream(script, [], MIXED_TEXT).final.text == expected
    recording = run_stream(script, MIXED_TEXT, MIXED_TEXT)
    tokens = [token for word in recording.final.words for token in word.tokens]
    assert "".join(recording.deltas) == recording.final.text == expected
    assert b"".join(token.token_bytes for token in tokens).decode() == expected
    assert len(recording.deltas) > 10


def test_delta_tokens_spell_converted_deltas():
    calls = []
    recording = RecordingListener()
    recording.on_text = lambda *arguments: calls.append(arguments)
    listener = add_script_conversion(recording, DecodeOptions(chinese_script=ChineseScript.TAIWAN))
    transcript = make_transcript(MIXED_TEXT)
    for word in transcript.words:
        listener.on_text(word.text, 0, "", word.tokens)
    listener.on_final(transcript)
    spelled = [b"".join(token.token_bytes for token in tokens).decode() for *_, tokens in calls]
    assert [text.strip() for text in spelled] == [text.strip() for text, *_ in calls]
    assert "".join(spelled) == recording.final.text != MIXED_TEXT


def test_japanese_clause_is_not_converted():
    recording = run_stream(ChineseScript.SIMPLIFIED, [], "電話の機能。電話機")
    assert recording.final.text == "電話の機能。电话机"


def test_withheld_delta_is_emitted_when_final_text_differs():
    recording = run_stream(ChineseScript.TAIWAN, ["开始", "通车"], "开启通车")
    assert (recording.deltas, recording.final.text) == (["開始", "通車"], "開啟通車")


def test_partial_text_is_converted_and_serves_as_lookahead():
    calls, tokens = [], [Token(0, "这个发".encode(), -0.5)]
    recording = RecordingListener()
    recording.on_text = lambda *arguments: calls.append(arguments)
    options = DecodeOptions(chinese_script=ChineseScript.TAIWAN)
    add_script_conversion(recording, options).on_text("这个发", 160, "型设计", tokens)
    assert calls == [("這個髮", 160, "型設計", [Token(0, "這個髮".encode(), -0.5)])]


@given(
    st.sampled_from(ChineseScript),
    st.lists(st.text("一发千钧头後后干乾面里の，a", min_size=1, max_size=4), max_size=20),
)
def test_deltas_concatenate_to_final_text(script, deltas):
    recording = run_stream(script, deltas, "".join(deltas))
    assert "".join(recording.deltas) == recording.final.text
    assert len(recording.final.text) == len("".join(deltas))
