"""The table of language names that a model sends to the front ends."""

from collections.abc import Iterable

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from models.text.languages import find_equivalent_codes, get_iso_code, standardize_tag

# ISO 639 code -> English name. OpenAI's API returns these spellings, so they are not CLDR's.
LANGUAGE_NAMES: dict[str, str] = dict(LANGUAGES)


def build_language_aliases(locales: Iterable[str]) -> dict[str, str]:
    """Map lower-case keys such as `en-us`, `en` and `english` to the closest of `locales`."""
    aliases = {locale.lower(): locale for locale in locales}
    for key, locale in list(aliases.items()):
        aliases.setdefault(get_iso_code(key), locale)
        aliases.setdefault(standardize_tag(get_iso_code(key)), locale)
    for key, locale in list(aliases.items()):  # last, so that a model's own code takes precedence
        for code in find_equivalent_codes(key):
            aliases.setdefault(code, locale)
    by_name = {name: aliases[code] for name, code in TO_LANGUAGE_CODE.items() if code in aliases}
    return aliases | by_name
