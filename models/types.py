"""The values that models exchange with their clients.

Audio is mono, signed 16-bit PCM at `SAMPLE_RATE`. Positions are in samples, and times in seconds.
"""

from collections.abc import Collection, Iterable
from enum import Enum

from msgspec import Struct
from msgspec.structs import replace

SAMPLE_RATE = 16_000
SAMPLE_BYTES = 2
MAX_WINDOW_SAMPLES = 30 * SAMPLE_RATE  # the longest audio that a model transcribes in one pass
MAX_CONTEXT_CHARACTERS = 16_000  # every pass tokenizes the context on the engine's only thread


class ChineseScript(Enum):
    SIMPLIFIED = "Hans"
    TAIWAN = "Hant-TW"
    HONG_KONG = "Hant-HK"


class DecodeOptions(Struct, frozen=True, weakref=True):
    language: str | None = None  # a value of `ModelInfo.language_aliases`, or None to detect it
    prompt: str = ""
    keywords: tuple[str, ...] = ()
    word_timestamps: bool = False  # whether to compute them where that takes extra work
    delta_tokens: bool = False  # whether a live stream reports the tokens of each delta
    is_short_file: bool = False  # gives it priority over longer files
    translate: bool = False  # into English
    allow_fallback_model: bool = False  # for speech in a language that the model lacks
    candidate_languages: tuple[str, ...] = ()  # without `language`, detection is limited to these
    chinese_script: ChineseScript | None = None  # None keeps the characters of the model

    @property
    def context(self) -> str:
        """The keywords and the prompt as one text, for models that are conditioned on text."""
        text = f"{', '.join(self.keywords)} {self.prompt.strip()}"
        return text[-MAX_CONTEXT_CHARACTERS:].strip()

    def restrict_languages(self, languages: Collection[str]) -> "DecodeOptions":
        """Return a copy that forces the only one of `languages`, or detects one of several."""
        if len(languages) == 1:
            return replace(self, language=next(iter(languages)), candidate_languages=())
        return replace(self, language=None, candidate_languages=tuple(languages))


class Token(Struct, array_like=True, gc=False):
    id: int
    token_bytes: bytes  # UTF-8, which may start or end inside a character
    logprob: float


class Word(Struct, array_like=True, gc=False):
    text: str  # including its leading space and its punctuation
    start: float
    end: float
    tokens: list[Token]


class Transcript(Struct, kw_only=True):
    words: list[Word] = []
    language: str | None = None  # the ISO 639 code of the first speech
    other_languages: tuple[str, ...] = ()  # of later speech, in order of first occurrence
    is_language_certain: bool = True  # if not, the languages of earlier speech take precedence
    channel: int | None = None  # the index of a file's channel, if channels are transcribed apart
    no_speech_prob: float = 0.0
    has_word_timestamps: bool = True  # if not, each word has the times of its speech segment

    @property
    def text(self) -> str:
        return join_words(self.words).strip()

    @property
    def languages(self) -> tuple[str, ...]:
        return (self.language, *self.other_languages) if self.language else ()

    def has_unknown_language(self, known_languages: Collection[str]) -> bool:
        """Whether the words are in a language outside `known_languages`, if any are known."""
        return bool(self.words and known_languages) and self.language not in {
            *known_languages,
            None,
        }

    def add_languages(self, languages: Iterable[str]) -> None:
        """Record the languages of speech that follows the current words."""
        if merged := tuple(dict.fromkeys([*self.languages, *languages])):
            self.language, self.other_languages = merged[0], merged[1:]


class ModelInfo(Struct, frozen=True, kw_only=True):
    """What the front ends know about a model."""

    name: str
    language_aliases: dict[str, str]  # lower-case tag or name -> the model's code
    language_names: dict[str, str]  # ISO 639 code -> English name
    max_concurrent_file_chunks: int
    chunk_ms: int  # the amount of new live audio that triggers a step
    has_word_timestamps: bool = True
    can_translate: bool = False
    max_keyword_characters: int | None = None  # for a model that cannot truncate its keywords


def join_words(words: Iterable[Word]) -> str:
    return "".join([word.text for word in words])
