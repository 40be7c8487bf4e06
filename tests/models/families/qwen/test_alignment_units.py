import numpy as np
import pytest

from models.families.qwen.alignment_units import assign_word_times, split_units
from models.types import Word


@pytest.mark.parametrize(
    ("language", "word_texts", "expected_units", "expected_times"),
    [
        ("zh", "开始|通车，|用|GPU", "开 始 通 车 用 GPU", [(0, 3), (4, 7), (8, 9), (10, 11)]),
        ("fr", "«| Oui| ?| C'est| ça.", "Oui C'est ça", [(0, 0), (0, 1), (1, 1), (2, 3), (4, 5)]),
        ("ja", "東|京の|Ａ|Ｉ。", "東京 の AI", [(0, 0.5), (0.5, 3), (4, 4.5), (4.5, 5)]),
        ("ko", "저는| 학생입니다.", "저는 학생입니다", [(0, 1), (2, 3)]),
    ],
)
def test_words_get_times_of_the_units_that_they_overlap(
    language, word_texts, expected_units, expected_times
):
    words = [Word(text, 0, 0, []) for text in word_texts.split("|")]
    units = split_units(words, language)
    assert units == expected_units.split()
    assign_word_times(words, units, np.arange(2.0 * len(units)).reshape(-1, 2))
    assert [(word.start, word.end) for word in words] == expected_times
