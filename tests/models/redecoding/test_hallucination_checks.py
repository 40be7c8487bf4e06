from models.redecoding.hallucination_checks import has_repetition_loop, trim_trailing_loop


def test_trim_trailing_loop_trims_only_repetition_at_end():
    assert trim_trailing_loop([1, 2, *[3, 4, 5] * 9, 3]) == [1, 2, 3, 4, 5]
    assert trim_trailing_loop([1, 1, 1, 1, 2, 3, 2, 3]) == [1, 1, 1, 1, 2, 3, 2, 3]


def test_has_repetition_loop_detects_loop_followed_by_other_tokens():
    assert has_repetition_loop([1, 2, *[3, 4, 5, 6, 7, 8] * 4, 9])


def test_has_repetition_loop_ignores_short_repetitions():
    assert not has_repetition_loop([1, *[2] * 8, *[3, 4, 5, 6, 7, 8, 9] * 3])
