"""Identifies the language of a transcript. Only engines import this module."""

from collections.abc import Collection, Iterable

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from models.text.languages import Detection, select_language
from models.text.words import is_unspaced

MIN_WORD_COUNT = 3
MIN_PROBABILITY = 0.7


class TextLanguageIdentifier:
    """Chooses among the ISO 639 codes in `languages`, with a byte n-gram classifier."""

    def __init__(self, languages: Iterable[str]) -> None:
        self._classifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
        self._classifier.set_languages(set(languages) & set(self._classifier.labels))

    def identify_language(self, text: str, candidates: Collection[str] = ()) -> Detection | None:
        """Return the language of `text`, or None if it is too short or ambiguous.

        If there are `candidates`, the language is one of them.
        """
        if len(text.split()) < MIN_WORD_COUNT and sum(map(is_unspaced, text)) < MIN_WORD_COUNT:
            return None
        if candidates:
            detection = select_language(dict(self._classifier.rank(text)), candidates)
        else:
            detection = Detection(*self._classifier.classify(text))
        return detection if detection and detection.probability >= MIN_PROBABILITY else None
