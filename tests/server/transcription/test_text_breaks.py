import pytest
from hypothesis import given
from hypothesis import strategies as st

from server.transcription.text_breaks import count_columns, wrap_lines


@pytest.mark.parametrize(
    ("text", "expected"),
    [("ab c", 4), ("e\u0301", 1), ("文ｱ", 3), ("ที่นี่", 2), ("مَرْحَبًا", 5), ("👨\u200d👩\u200d👧", 2)],
)
def test_count_columns_counts_grapheme_clusters(text, expected):
    assert count_columns(text) == expected


@pytest.mark.parametrize(
    ("language", "words"),
    [
        ("ja", "関係者に|よると、|コンピューターの|「東京オリンピック」で|使われていました。"),
        ("zh", "中华|人民|共和国|的|桥梁|于|2011|年|开始|通车，|但是|直到|“三月”|才|完成。"),
        ("th", "การ|แข่งขัน|กีฬา|โอลิมปิก|จะ|จัด|ขึ้น|ที่|กรุงเทพมหานคร"),
        ("ko", "안녕하세요| 저는| 한국어를| 공부하는| 학생입니다."),
        ("fr", "Quoi ?| « Oui »,| peut-être| que| M. Dupont| viendra !"),
    ],
)
@pytest.mark.parametrize("is_language_known", [True, False])
def test_wrap_lines_breaks_only_between_words(language, words, is_language_known):
    units = words.split("|")
    text, languages = "".join(units), [language] * is_language_known
    allowed_suffixes = {"".join(units[index:]).strip() for index in range(len(units))}
    for max_columns in range(max(map(count_columns, units)), count_columns(text)):
        lines = wrap_lines(text, languages, max_columns)
        assert max(map(count_columns, lines)) <= max_columns
        assert lines[-1] in allowed_suffixes
        assert all(any(suffix.startswith(line) for suffix in allowed_suffixes) for line in lines)


def test_wrap_lines_breaks_overlong_word_only_where_unicode_allows():
    assert wrap_lines("a well-known " + "b" * 9, ["en"], 7) == ["a well-", "known", "b" * 9]
    assert wrap_lines("コンピューター", ["ja"], 8) == ["コン", "ピュー", "ター"]


@given(st.text("aB .?-\n\xa0関係のー。「𠮷กี่مَ😀\u200d"), st.integers(1, 12))
def test_wrap_lines_keeps_every_character_and_leaves_no_line_empty(text, max_columns):
    lines = wrap_lines(f"a{text}", [], max_columns)
    assert "".join("".join(lines).split()) == "".join(f"a{text}".split())
    assert all(line and line == line.strip() for line in lines)
