"""The languages that a checkpoint offers."""

from models.conformer.config import ConformerConfig
from models.loading.language_aliases import LANGUAGE_NAMES

# From Nemotron 3.5's model card. The first locale of a language is the one that its code selects.
TRAINED_LOCALES = (
    *("en-US", "en-GB", "es-US", "es-ES", "fr-FR", "fr-CA", "pt-PT", "pt-BR", "ar-AR", "bg-BG"),
    *("cs-CZ", "da-DK", "de-DE", "el-GR", "et-EE", "fi-FI", "he-IL", "hi-IN", "hr-HR", "hu-HU"),
    *("it-IT", "ja-JP", "ko-KR", "lt-LT", "lv-LV", "mt-MT", "nb-NO", "nl-NL", "nn-NO", "pl-PL"),
    *("ro-RO", "ru-RU", "sk-SK", "sl-SI", "sv-SE", "th-TH", "tr-TR", "uk-UA", "vi-VN", "zh-CN"),
)
# NVIDIA's prompt dictionary has this many ids: those above, `auto`, and 43 for fine-tuning.
PUBLISHED_PROMPT_COUNT = 84
NEMOTRON_LANGUAGE_NAMES = LANGUAGE_NAMES | {"nb": LANGUAGE_NAMES["no"]}


def get_locales(config: ConformerConfig) -> list[str]:
    """Return the locales that the model was trained on, as far as its checkpoint shows."""
    prompt_ids = config.prompt_ids
    is_published_dictionary = len(set(prompt_ids.values())) == PUBLISHED_PROMPT_COUNT
    if is_published_dictionary and prompt_ids.keys() >= set(TRAINED_LOCALES):
        return list(TRAINED_LOCALES)
    if prompt_ids:
        return [locale for locale in prompt_ids if locale != "auto"]
    if config.language:
        return [config.language]
    return list(LANGUAGE_NAMES)  # a .nemo file does not record its training languages
