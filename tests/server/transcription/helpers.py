from models.text.words import WordBuilder
from models.types import Word


def make_words(
    text: str, start_seconds: float = 0.0, character_seconds: float = 0.05
) -> list[Word]:
    """Return the words of a model that emits one token for each character of `text`."""
    builder = WordBuilder()
    for index, character in enumerate(text):
        start = start_seconds + index * character_seconds
        builder.add(index, character.encode(), 0.0, start, start + character_seconds)
    return builder.words
