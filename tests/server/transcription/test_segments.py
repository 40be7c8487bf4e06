import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.types import Word, join_words
from server.transcription.segments import split_segments
from tests.server.transcription.helpers import make_words

# The text, the duration, and the pause after each word.
WORD_SPECS = st.tuples(
    st.sampled_from([" a", " longer,", " End.", " Mr.", "関", "係", "。", " ?"]),
    st.floats(0.05, 1),
    st.floats(0, 1),
)


@given(st.lists(WORD_SPECS))
def test_split_segments_keeps_every_word_and_limits_duration(word_specs):
    words, start = [], 0.0
    for text, duration, pause in word_specs:
        words.append(Word(text, start, start + duration, []))
        start += duration + pause
    segments = list(split_segments(words, ["en"]))
    assert [word for segment in segments for word in segment] == words
    assert all(segment[-1].end - segment[0].start <= 7 for segment in segments)


def split_text(words, *languages):
    return "|".join(join_words(segment) for segment in split_segments(words, languages))


@pytest.mark.parametrize(
    ("languages", "expected"),
    [
        ("", "I met Mr. Smith and Dr. Jones in St. Louis.| OK.| So did I.| No.| Why?"),
        ("en", 'John F. Kennedy said "Stop it.| Go home."| It was 3.5 m.p.h. or less.'),
        ("en", "No.| Call me.| I am in No. 5 for approx. two days."),
        ("en", "ask mr. smith.| he knows."),
        ("de", "Am 3. Oktober kam Hr. Meier bzw. Dr. Roth.| Es war 1990.| Ja."),
        ("fr", "M. Dupont est là ?| « Non. »| Il part."),
        ("fr", "The translation names Mr. Smith.| Yes."),
        ("es", "La Dra. Ruiz vio el sol.| ¿Qué?"),
        ("en pl", "Yes.| To prof. Nowak.| Tak."),
        ("ru", "Это А. С. Пушкин.| Да."),
        ("el", "Τι κάνεις;| Καλά."),
        ("hi", "यह ठीक है।| हाँ॥| नहीं"),
        ("ar", "كيف حالك؟| أنا بخير، شكرا.| نعم"),
        ("ur", "یہ ہے۔| ہاں"),
        ("ja", "そうです。|「本当？」|うん"),
        ("zh", "你好。|好吗?|好"),
    ],
)
def test_split_segments_ends_at_sentences_and_not_at_abbreviations(languages, expected):
    assert split_text(make_words(expected.replace("|", "")), *languages.split()) == expected


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("ar", "ذهبت إلى السوق في الصباح،| ثم عدت إلى البيت قبل أن تغرب الشمس"),
        ("zh", "我们今天早上去了市场，|然后在太阳下山之前回到了家里面休息"),
        ("en", "we went to see the good| old Mr. Smith at his house"),
    ],
)
def test_split_segments_splits_long_sentence_at_clause_end_or_between_words(language, expected):
    text = expected.replace("|", "")
    assert split_text(make_words(text, character_seconds=8 / len(text)), language) == expected


@pytest.mark.parametrize(
    ("before", "after", "pause_seconds", "is_split"),
    [
        ("Ask him", " now", 1, True),
        ("Ask Mr.", " Smith", 1, False),
        ("Ask Mr.", " Smith", 3, True),
        ("その関係", "者です", 1, False),
        ("関係者に", "聞きました", 1, True),
        ("Tu viens", " ?", 3, False),
    ],
)
def test_split_segments_needs_longer_pause_inside_a_word(before, after, pause_seconds, is_split):
    words = make_words(before)
    words += make_words(after, words[-1].end + pause_seconds)
    assert ("|" in split_text(words)) == is_split
