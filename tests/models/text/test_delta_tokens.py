from hypothesis import given
from hypothesis import strategies as st

from models.text.delta_tokens import find_delta_tokens
from models.text.words import WordBuilder
from models.types import join_words

# Each entry is the tokens of some whole characters.
TOKEN_GROUPS = [[b" one"], [b"ty"], [b","], [b" ", b"two"], [b"\xe4\xbd", b"\xa0"], ["好".encode()]]


@given(st.lists(st.sampled_from(TOKEN_GROUPS), max_size=8), st.data())
def test_delta_between_any_token_boundaries_gets_exactly_its_tokens(groups, data):
    builder, token_counts, text_lengths = WordBuilder(), [0], [0]
    for group in groups:
        for token_id, token_bytes in enumerate(group, token_counts[-1]):
            builder.add(token_id, token_bytes, logprob=0, start=0, end=0)
        token_counts.append(token_counts[-1] + len(group))
        text_lengths.append(len(join_words(builder.words)))
    start, stop = sorted(data.draw(st.integers(0, len(groups))) for _ in range(2))
    text = join_words(builder.words)
    delta, partial_text = text[text_lengths[start] : text_lengths[stop]], text[text_lengths[stop] :]
    tokens = find_delta_tokens(builder.words, delta.lstrip(), partial_text)
    assert [token.id for token in tokens] == list(range(token_counts[start], token_counts[stop]))
