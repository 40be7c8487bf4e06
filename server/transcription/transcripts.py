"""Values derived from the transcripts of a file's chunks or of a live turn."""

import math
from collections.abc import Iterable
from statistics import fmean

from models.types import Transcript, Word, join_words


def join_transcripts(transcripts: Iterable[Transcript]) -> str:
    """Return the text of consecutive `transcripts`, without leading or trailing spaces."""
    return "".join(join_words(transcript.words) for transcript in transcripts).strip()


def get_spoken_languages(transcripts: Iterable[Transcript]) -> list[str]:
    """Return the ISO 639 codes of the non-empty `transcripts`, in order of first occurrence."""
    spoken = (transcript for transcript in transcripts if transcript.words)
    return list(dict.fromkeys(code for transcript in spoken for code in transcript.languages))


def compute_word_probability(word: Word) -> float:
    """Return the mean probability of the tokens of `word`."""
    return fmean(math.exp(token.logprob) for token in word.tokens)
