"""The LocalAgreement-2 policy, which selects the words of a changing hypothesis to emit."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from models.text.words import normalize_text


def find_prefix_end(prefix: Sequence[str], words: Sequence[str]) -> int:
    """Return the index in `words` that follows `prefix`, which may match only approximately."""
    if words[: len(prefix)] == prefix:
        return len(prefix)
    matcher = SequenceMatcher(
        None, list(map(normalize_text, prefix)), list(map(normalize_text, words)), autojunk=False
    )
    matches = matcher.get_matching_blocks()[:-1]  # the last block is an empty sentinel
    if not matches:
        return len(prefix)
    prefix_index, word_index, _ = matches[-1]
    return word_index + len(prefix) - prefix_index


class LocalAgreement:
    """Confirms a word once two consecutive hypotheses agree on it and another word follows it.

    Confirmed text is never retracted, even if a later hypothesis revises it.
    """

    def __init__(self) -> None:
        self._confirmed: list[str] = []
        self._unconfirmed: list[str] = []

    def add_hypothesis(self, words: Sequence[str]) -> tuple[str, str]:
        """Return the text that `words` newly confirm, and the partial text that follows it."""
        new_words = list(words[find_prefix_end(self._confirmed, words) :])
        agreed_count = 0
        for word, previous_word in zip(new_words[:-1], self._unconfirmed):
            if word != previous_word and normalize_text(word) != normalize_text(previous_word):
                break
            agreed_count += 1
        self._confirmed += new_words[:agreed_count]
        self._unconfirmed = new_words[agreed_count:]
        return "".join(new_words[:agreed_count]), "".join(self._unconfirmed)

    def defer_hypothesis(self, words: Sequence[str]) -> None:
        """Confirm nothing, but compare the next hypothesis with `words`."""
        self._unconfirmed = list(words[find_prefix_end(self._confirmed, words) :])

    def finalize_window(self, words: Sequence[str]) -> str:
        """Return the text of a window's final `words` that was not confirmed before.

        Confirmed words that lie beyond the window's end carry over to the next window.
        """
        new_words = words[find_prefix_end(self._confirmed, words) :]
        if new_words:
            self._confirmed = []
        else:
            self._confirmed = self._confirmed[find_prefix_end(words, self._confirmed) :]
        self._unconfirmed = []
        return "".join(new_words)
