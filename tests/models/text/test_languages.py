import pytest

from models.loading.language_aliases import build_language_aliases
from models.text.languages import UnsupportedLanguageError, resolve_chinese_script, resolve_language
from models.types import ChineseScript

ALIASES = build_language_aliases(["en-US", "en-GB", "de-DE", "zh", "yue", "jw", "tl", "he", "my"])


@pytest.mark.parametrize(
    ("user_input", "expected"),
    [
        ("auto", None),
        ("EN", "en-US"),
        ("en_GB", "en-GB"),
        ("en-Latn-GB", "en-GB"),
        ("en-AU", "en-US"),
        ("German", "de-DE"),
        ("Deutsch", "de-DE"),
        ("deu", "de-DE"),
        ("cmn-Hans-CN", "zh"),
        ("zh-whatever-it-is", "zh"),
        ("Cantonese", "yue"),
        ("jv", "jw"),
        ("jw", "jw"),
        ("fil", "tl"),
        ("iw", "he"),
        ("myanmar", "my"),
    ],
)
def test_resolve_language_accepts_tags_and_names(user_input, expected):
    assert resolve_language(user_input, ALIASES, "model") == expected


@pytest.mark.parametrize("user_input", ["fr", "Klingon", "xx", "-", "und", "\0", "12", "x-private"])
def test_resolve_language_lists_supported_codes_in_error(user_input):
    with pytest.raises(UnsupportedLanguageError, match="de-DE, en-GB, en-US"):
        resolve_language(user_input, ALIASES, "model")


@pytest.mark.parametrize(
    ("locales", "user_input", "expected"),
    [
        (["no", "nn"], "nb-NO", "no"),
        (["no", "nn"], "nob", "no"),
        (["no", "nn"], "Norwegian Bokmål", "no"),
        (["no", "nn"], "nn-NO", "nn"),
        (["nn-NO", "nb-NO"], "no", "nb-NO"),
        (["nn-NO", "nb-NO"], "no-NO", "nb-NO"),
        (["nn-NO", "nb-NO"], "Norwegian", "nb-NO"),
        (["no", "nb-NO"], "no", "no"),
    ],
)
def test_resolve_language_accepts_equivalent_macrolanguage(locales, user_input, expected):
    assert resolve_language(user_input, build_language_aliases(locales), "model") == expected


@pytest.mark.parametrize(
    ("locale", "user_input"),
    [("da", "nb"), ("nb-NO", "nn"), ("hr", "bs"), ("de", "gsw"), ("ms", "id"), ("zh", "yue")],
)
def test_resolve_language_rejects_related_language(locale, user_input):
    with pytest.raises(UnsupportedLanguageError):
        resolve_language(user_input, build_language_aliases([locale]), "model")


@pytest.mark.parametrize(
    ("user_inputs", "expected"),
    [
        *[([tag], ChineseScript.SIMPLIFIED) for tag in ("zh-CN", "zh_sg", "zh-Hans", "zh-Hans-TW")],
        *[([tag], ChineseScript.TAIWAN) for tag in ("zh-TW", "zh-Hant", "cmn-Hant-CN")],
        *[([tag], ChineseScript.HONG_KONG) for tag in ("zh-HK", "zh-Hant-MO", "yue-HK")],
        *[([tag], None) for tag in ("zh", "Chinese", "yue", "en-TW", "zh-Latn", "auto", "")],
        (["Traditional Chinese"], ChineseScript.TAIWAN),
        (["en-US", "zh-CN"], ChineseScript.SIMPLIFIED),
        (["zh-TW", "zh-CN"], None),
    ],
)
def test_resolve_chinese_script_follows_script_then_territory(user_inputs, expected):
    assert resolve_chinese_script(user_inputs) is expected
