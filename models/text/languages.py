"""Resolves the tag or name of a language to the code that a model uses for it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from operator import itemgetter
from typing import NamedTuple

import langcodes
from langcodes.data_dicts import MACROLANGUAGES

from models.types import ChineseScript

# CLDR's distance between `nb` and `no` is 1. Distinct languages, like `nb` and `da`, are 4 or more.
MAX_EQUIVALENT_DISTANCE = 1
HONG_KONG_TERRITORIES = ("HK", "MO")


class UnsupportedLanguageError(ValueError):
    """The model does not support the language, or the input names no language."""


class Detection(NamedTuple):
    language: str
    probability: float


def restrict_probabilities(
    probabilities: Mapping[str, float], candidates: Collection[str]
) -> dict[str, float]:
    """Return the probabilities given that the language is one of `candidates`, if there are any.

    Any mass that `probabilities` omits stays unassigned.
    """
    if not candidates:
        return dict(probabilities)
    allowed = {code: value for code, value in probabilities.items() if code in candidates}
    total = sum(allowed.values()) + max(0.0, 1 - sum(probabilities.values()))
    return {code: value / (total or 1) for code, value in allowed.items()}


def select_language(
    probabilities: Mapping[str, float], candidates: Collection[str] = ()
) -> Detection | None:
    """Return the most probable of `candidates`, or of all languages, or None if none is scored."""
    allowed = restrict_probabilities(probabilities, candidates)
    return Detection(*max(allowed.items(), key=itemgetter(1))) if allowed else None


def get_iso_code(locale: str) -> str:
    """Return the language subtag of a model's `locale` unchanged: `de` for `de-DE`."""
    return locale.partition("-")[0]


def standardize_tag(tag: str) -> str:
    """Return the standard BCP 47 form of `tag` in lower case: `jv` for Whisper's `jw`."""
    return langcodes.standardize_tag(tag, macro=True).lower()


def find_equivalent_codes(code: str) -> list[str]:
    """Return the macrolanguage or members that mean the same as the ISO 639 `code`."""
    members = [member for member, macro in MACROLANGUAGES.items() if macro == code]
    return [
        other
        for other in filter(None, [MACROLANGUAGES.get(code), *members])
        if langcodes.tag_distance(other, code) <= MAX_EQUIVALENT_DISTANCE
    ]


def resolve_language(user_input: str, aliases: Mapping[str, str], model_name: str) -> str | None:
    """Return the model's code for `user_input`, or None for `auto`.

    `user_input` is a BCP 47 tag or the name of a language. `aliases` is the model's
    `ModelInfo.language_aliases`.
    """
    key = _normalize_input(user_input)
    if key == "auto":
        return None
    for candidate in _generate_alias_keys(key):
        if candidate in aliases:
            return aliases[candidate]
    supported = ", ".join(sorted(set(aliases.values())))
    raise UnsupportedLanguageError(
        f"{model_name} does not know the language `{user_input}`. It knows: {supported}."
    )


def resolve_chinese_script(user_inputs: Iterable[str]) -> ChineseScript | None:
    """Return the script that the Chinese tags in `user_inputs` specify, if it is exactly one."""
    languages = [_parse_language(_normalize_input(user_input)) for user_input in user_inputs]
    scripts = {_get_chinese_script(language) for language in languages if language} - {None}
    return scripts.pop() if len(scripts) == 1 else None


def _get_chinese_script(language: langcodes.Language) -> ChineseScript | None:
    is_chinese = "zh" in (language.language, MACROLANGUAGES.get(language.language or ""))
    if not is_chinese or not (language.script or language.territory):
        return None
    language = language.maximize()  # adds the most likely script and territory
    if language.script == "Hant":
        is_hong_kong = language.territory in HONG_KONG_TERRITORIES
        return ChineseScript.HONG_KONG if is_hong_kong else ChineseScript.TAIWAN
    return ChineseScript.SIMPLIFIED if language.script == "Hans" else None


def _normalize_input(user_input: str) -> str:
    return user_input.lower().replace("_", "-")


def _parse_language(key: str) -> langcodes.Language | None:
    """Parse a tag or a name. Return None if `key` is neither."""
    try:
        language = langcodes.get(key) if langcodes.tag_is_valid(key) else langcodes.find(key)
    except (LookupError, ValueError):
        return None
    return language.prefer_macrolanguage()


def _generate_alias_keys(key: str) -> Iterator[str]:
    """Yield the keys under which `key` may be listed, from the most specific to the least."""
    yield key
    if language := _parse_language(key):
        yield f"{language.language}-{language.territory}".lower()
        yield language.language or ""
    yield get_iso_code(key)
