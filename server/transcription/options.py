"""Resolves the model name and options of a request, and checks that the model supports them."""

from collections.abc import Container, Iterable, Sequence

from models.text.languages import (
    UnsupportedLanguageError,
    get_iso_code,
    resolve_chinese_script,
    resolve_language,
)
from models.types import DecodeOptions, ModelInfo, Transcript
from server.transcription.errors import (
    KeywordLimitError,
    LanguageNotSupportedError,
    ModelNotFoundError,
    TranslationNotSupportedError,
    WordTimestampsNotSupportedError,
)

SUGGESTED_ALIGNER = "Qwen/Qwen3-ForcedAligner-0.6B-hf"


def find_candidate_models(
    name: str | None, models: list[ModelInfo], default_aliases: Container[str] = ()
) -> list[ModelInfo]:
    """Return the models that may serve a request for `name`, in order of preference.

    An empty `name`, or one of a protocol's `default_aliases`, allows all of `models`.
    """
    for model in models:
        if model.name == name:
            return [model]
    if not name or name in default_aliases:
        return models
    served_names = ", ".join(model.name for model in models)
    raise ModelNotFoundError(f"There is no model `{name}`. This server has: {served_names}.")


def select_model(
    candidates: Sequence[ModelInfo], *, languages: Sequence[str], translate: bool
) -> ModelInfo:
    """Return the first of `candidates` that supports the task and all of `languages`.

    If none does, return the closest, for which `resolve_decode_options` raises the error.
    """
    if translate:
        candidates = [model for model in candidates if model.can_translate] or candidates[:1]
    for model in candidates:
        if _supports_languages(model, languages):
            return model
    return max(candidates, key=_count_languages)


def resolve_decode_options(
    model: ModelInfo,
    *,
    languages: Sequence[str] = (),
    prompt: str = "",
    keywords: Iterable[str] = (),
    word_timestamps: bool = False,
    translate: bool = False,
    allow_fallback_model: bool = False,
) -> DecodeOptions:
    """Return the options for `model`, or raise `TranscriptionError` if it does not support them.

    `languages` holds tags or names as the client wrote them. Several restrict detection, and none
    or `auto` leaves it unrestricted. Empty languages and keywords are ignored.
    """
    options = DecodeOptions(
        chinese_script=resolve_chinese_script(languages),
        prompt=prompt,
        keywords=tuple(filter(None, keywords)),
        word_timestamps=word_timestamps,
        translate=translate,
        allow_fallback_model=allow_fallback_model,
    ).restrict_languages(_resolve_languages(model, languages))
    max_characters = model.max_keyword_characters
    if max_characters and sum(map(len, options.keywords)) > max_characters:
        raise KeywordLimitError(
            f"{model.name} takes at most {max_characters} characters of keywords."
        )
    if translate and not model.can_translate:
        raise TranslationNotSupportedError(
            f"{model.name} cannot translate. Multilingual Whisper models can, except turbo."
        )
    return options


def check_model_word_timestamps(model: ModelInfo) -> None:
    """Raise `WordTimestampsNotSupportedError` if `model` has no word timestamps."""
    if not model.has_word_timestamps:
        raise WordTimestampsNotSupportedError(
            f"No word times: {model.name} has none. "
            f"Start Keel with `--aligner {SUGGESTED_ALIGNER}`."
        )


def check_transcript_word_timestamps(transcripts: Iterable[Transcript]) -> None:
    """Raise `WordTimestampsNotSupportedError` if any of `transcripts` has unaligned words."""
    for transcript in transcripts:
        if transcript.words and not transcript.has_word_timestamps:
            raise WordTimestampsNotSupportedError(
                f"No word times: the aligner cannot time speech in `{transcript.language}`."
            )


def _count_languages(model: ModelInfo) -> int:
    return len({get_iso_code(locale) for locale in model.language_aliases.values()})


def _supports_languages(model: ModelInfo, languages: Iterable[str]) -> bool:
    try:
        _resolve_languages(model, languages)
    except LanguageNotSupportedError:
        return False
    return True


def _resolve_languages(model: ModelInfo, languages: Iterable[str]) -> tuple[str, ...]:
    """Return the model's distinct codes for `languages` in order, or none if one is `auto`."""
    try:
        codes = [
            resolve_language(user_input, model.language_aliases, model.name)
            for user_input in languages
            if user_input
        ]
    except UnsupportedLanguageError as error:
        raise LanguageNotSupportedError(str(error)) from None
    return () if None in codes else tuple(dict.fromkeys(filter(None, codes)))
