import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.text.words import WordBuilder, offset_and_respace_words
from models.types import Word, join_words

LOGPROB = -0.5


def build_words(token_bytes):
    """Return the text deltas and the words. Token `n` has the id `n`, and lasts from n to n+1 s."""
    builder = WordBuilder()
    deltas = [
        builder.add(index, data, LOGPROB, index, index + 1)
        for index, data in enumerate(token_bytes)
    ]
    return deltas, builder.words


@given(st.text("ab é,.中文。😀ไทย", min_size=1), st.lists(st.integers(1, 4), min_size=1))
def test_word_builder_preserves_text_for_any_split_of_its_bytes(text, token_sizes):
    remaining, token_bytes = text.encode(), []
    while remaining:
        size = token_sizes[len(token_bytes) % len(token_sizes)]
        token_bytes.append(remaining[:size])
        remaining = remaining[size:]
    deltas, words = build_words(token_bytes)
    tokens = [token for word in words for token in word.tokens]
    assert "".join(deltas) == join_words(words) == text
    assert [token.id for token in tokens] == list(range(len(token_bytes)))
    assert sum(token.logprob for token in tokens) == LOGPROB * len(token_bytes)


def test_word_builder_attaches_punctuation_without_extending_end_time():
    token_texts = [" fox", "trot", "", ",", " ", "7", "中", "文", "。", "ok"]
    _, words = build_words([text.encode() for text in token_texts])
    expected = [(" foxtrot,", 0, 2), (" 7", 4, 6), ("中", 6, 7), ("文。", 7, 8), ("ok", 9, 10)]
    assert [(word.text, word.start, word.end) for word in words] == expected


def test_word_builder_attaches_opening_punctuation_to_the_next_word():
    _, words = build_words([character.encode() for character in "中。「文」说“好”"])
    assert [word.text for word in words] == ["中。", "「文」", "说", "“好”"]


def test_word_builder_drops_invalid_utf8():
    _, words = build_words([b" a", b"\xe4\xb8", b" b", b"\xff", b"\xe4"])
    assert join_words(words) == " a b"


@pytest.mark.parametrize(
    ("preceding_text", "text", "expected"),
    [
        ("", " a", "a"),
        ("a.", "b", " b"),
        ("中。", " 文", "文"),
        ("한", "국", " 국"),
        ("ไทย", " ไทย", "ไทย"),
    ],
)
def test_offset_and_respace_words_adds_space_by_script(preceding_text, text, expected):
    [word] = offset_and_respace_words(preceding_text, [Word(text, 1, 2, [])], 10)
    assert (word.text, word.start, word.end) == (expected, 11, 12)
