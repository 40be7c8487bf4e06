from hypothesis import given
from hypothesis import strategies as st

from models.redecoding.local_agreement import LocalAgreement

WORDS = [f" w{index}" for index in range(30)]
word_indices = st.integers(0, len(WORDS))


@given(st.lists(word_indices), word_indices, st.lists(word_indices))
def test_local_agreement_emits_each_word_once_in_order_across_windows(
    first_window_ends, split_index, second_window_ends
):
    agreement, emitted = LocalAgreement(), ""
    for step, end in enumerate(sorted(first_window_ends)):
        emitted += agreement.add_hypothesis([*WORDS[:end], f" unstable{step}"])[0]
    emitted += agreement.finalize_window(WORDS[:split_index])
    for step, end in enumerate(sorted(second_window_ends)):
        emitted += agreement.add_hypothesis([*WORDS[split_index:end], f" unstable{step}"])[0]
    assert emitted + agreement.finalize_window(WORDS[split_index:]) == "".join(WORDS)


def test_local_agreement_neither_repeats_nor_skips_words_after_revision():
    agreement = LocalAgreement()
    agreement.add_hypothesis(["ice", " cream", " for", " a"])
    confirmed, partial = agreement.add_hypothesis(["Ice", " cream,", " for", " all"])
    assert (confirmed, partial) == ("Ice cream, for", " all")
    final_words = ["I", " do", " scream", " for", " all", " time"]
    assert agreement.finalize_window(final_words) == " all time"
