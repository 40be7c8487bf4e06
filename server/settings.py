"""Server settings. Flags override `KEEL_*` environment variables, which override a YAML file."""

import difflib
import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import ByteSize, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    YamlConfigSettingsSource,
)

from models.config import Precision
from models.text.validation import format_validation_error
from server.ipc.shared_state import MAX_FRONTENDS

# The rate that one engine's Python thread sustains with headroom, including server VAD.
MAX_CHUNKS_PER_SECOND_PER_ENGINE = 20_000
ASSUMED_CHUNK_MS = 160  # for the default engine count, if chunk_ms is not set
_CONFIG_ARGUMENT = "config"  # the constructor argument that carries the YAML file's path
_MIN_TYPO_SIMILARITY = 0.8  # between an unknown YAML key and a setting, for the key to be printed
_YAML_QUOTING_HINT = "Check the indentation, and quote any value that contains punctuation"


class SettingsError(Exception):
    """A setting is invalid, or the YAML file cannot be read.

    The message quotes no text that could be part of a secret.
    """


class Settings(BaseSettings):
    """The field names are public, and are documented in docs/settings.md."""

    model_config = SettingsConfigDict(
        env_prefix="KEEL_",
        env_ignore_empty=True,
        frozen=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )

    model: Annotated[list[str], NoDecode] = []
    aligner: str | None = None
    # Errors print the host, and YAML appends a wrongly indented next line to it after a space.
    host: str = Field("127.0.0.1", pattern=r"^\S*$")
    port: int = Field(8000, ge=0, le=65535)
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Precision = "auto"
    chunk_ms: int | None = Field(None, gt=0)
    head: Literal["rnnt", "ctc"] | None = None
    keyword_weight: float = Field(1, ge=0, le=10)
    # The default allows for fast speech in scripts that need a token for every one or two bytes.
    max_tokens_per_second: float = Field(24, gt=0, le=32)
    retries: bool = True  # decode again after a failed hallucination check
    full_window: bool | None = None  # encode all of the padding in Whisper's 30 s window
    max_streams: int | None = Field(None, gt=0)
    memory_limit: ByteSize | None = Field(None, gt=0)
    api_key: SecretStr | None = Field(None, min_length=1)
    allow_anonymous: bool = False
    allowed_hosts: Annotated[list[str], NoDecode] = []
    engines: int | None = Field(None, gt=0, le=8)
    front_ends: int | None = Field(None, gt=0, le=MAX_FRONTENDS)
    max_files: int | None = Field(None, gt=0)
    max_upload: ByteSize = Field(ByteSize(4 << 30), gt=0)
    max_file_seconds: float = Field(24 * 3600, gt=0)
    upload_idle_seconds: float = Field(60, gt=0)
    stream_idle_seconds: float = Field(600, gt=0)
    graph_idle_seconds: float = Field(120, gt=0)
    stall_seconds: float | None = Field(None, gt=0)

    @property
    def engine_count(self) -> int:
        """`engines` if set. The default is at most 2: each has its own weights and CUDA graphs."""
        if self.engines:
            return self.engines
        chunks_per_second = (self.max_streams or 0) * 1000 / (self.chunk_ms or ASSUMED_CHUNK_MS)
        return 2 if chunks_per_second > MAX_CHUNKS_PER_SECOND_PER_ENGINE else 1

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Return the sources in descending priority: flags, environment, YAML file."""
        assert isinstance(init_settings, InitSettingsSource)
        yaml_file = init_settings.init_kwargs.pop(_CONFIG_ARGUMENT, None)
        return init_settings, env_settings, _StrictYamlSource(settings_cls, yaml_file)

    @field_validator("model", "allowed_hosts", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        if isinstance(value, str):
            return [name.strip() for name in value.split(",") if name.strip()]
        return value

    @field_validator("allowed_hosts")
    @classmethod
    def _check_host_patterns(cls, patterns: list[str]) -> list[str]:
        if not all(re.fullmatch(r"[\w.*-]+", pattern, re.ASCII) for pattern in patterns):
            raise ValueError(
                "each entry must be a name such as keel.example.com or *.example.com, "
                "without a scheme, port or path"
            )
        return patterns

    @field_validator("precision", mode="before")
    @classmethod
    def _convert_bit_count_to_string(cls, value: object) -> object:
        return str(value) if isinstance(value, int) else value  # YAML parses 8 and 16 as numbers

    @field_validator("port", mode="before")
    @classmethod
    def _reject_kubernetes_service_link(cls, value: object) -> object:
        if str(value).startswith("tcp://"):
            raise ValueError(
                "Kubernetes has set KEEL_PORT to a tcp:// URL, for a Service named keel: "
                "set `enableServiceLinks: false` or KEEL_PORT in the pod spec"
            )
        return value

    @model_validator(mode="after")
    def _require_api_key_beyond_loopback(self) -> Self:
        if not (is_loopback(self.host) or self.api_key or self.allow_anonymous):
            raise ValueError(
                f"listening on {self.host} lets anyone on the network use the server: "
                "set --api-key, or --allow-anonymous to permit that"
            )
        return self


def is_loopback(host: str) -> bool:
    """Return True for `localhost` and for loopback IP addresses."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """Merge `flags`, the environment and the YAML file `config`. A flag that is None is unset.

    Raises SettingsError with a one-line message.
    """
    overrides = {name: value for name, value in flags.items() if value is not None}
    if config:
        overrides[_CONFIG_ARGUMENT] = config
    try:
        return Settings(**overrides)
    except ValidationError as error:
        messages = (
            f"{problem.field}: {problem.message}" if problem.field else problem.message
            for problem in format_validation_error(error)
        )
        raise SettingsError("; ".join(messages)) from None


class _StrictYamlSource(YamlConfigSettingsSource):
    """A YAML source that allows dashes in keys, ignores null values and rejects unknown keys."""

    def _read_files(self, files: Any, deep_merge: bool = False) -> dict[str, Any]:
        # The base class silently skips a missing file or a pipe.
        return self._read_file(files) if files else {}

    def _read_file(self, file_path: Any) -> dict[str, Any]:
        document = _parse_yaml_file(file_path) or {}
        if not isinstance(document, dict):
            raise SettingsError(f"{file_path} must contain a mapping of `key: value` lines")
        values = {str(key).replace("-", "_"): value for key, value in document.items()}
        for index, key in enumerate(values):
            _check_setting_name(key, index, file_path)
        return {key: value for key, value in values.items() if value is not None}


def _parse_yaml_file(file_path: Path) -> object:
    """Return the document, or raise SettingsError without PyYAML's message, which quotes it."""
    try:
        return yaml.safe_load(file_path.read_bytes())  # given bytes, PyYAML detects UTF-16
    except OSError as error:
        reason = error.strerror
    except yaml.reader.ReaderError as error:
        reason = f"invalid encoding or a control character at position {error.position}"
    except Exception as error:  # a value such as `!!int x` or `2025-13-01` raises a built-in error
        reason = f"invalid YAML{_format_error_location(error)}. {_YAML_QUOTING_HINT}"
    raise SettingsError(f"cannot read {file_path}: {reason}")


def _format_error_location(error: Exception) -> str:
    if not isinstance(error, yaml.MarkedYAMLError):
        return ""
    marks = filter(None, (error.context_mark, error.problem_mark))
    locations = [f"line {mark.line + 1}, column {mark.column + 1}" for mark in marks]
    return " at " + " to ".join(dict.fromkeys(locations))


def _check_setting_name(name: str, index: int, file_path: Path) -> None:
    """Raise SettingsError if `name`, the key at `index` in the file, is not a setting."""
    if name in Settings.model_fields:
        return
    [closest] = difflib.get_close_matches(name.lower(), Settings.model_fields, n=1, cutoff=0)
    similarity = difflib.SequenceMatcher(a=closest, b=name.lower()).ratio()
    # A syntax mistake can turn a secret into a key, so only a misspelled setting is printed.
    is_typo = name.isidentifier() and similarity >= _MIN_TYPO_SIMILARITY
    problem = f"no setting `{name}`" if is_typo else f"an unknown setting as key number {index + 1}"
    raise SettingsError(f"{file_path} has {problem}; did you mean `{closest}`?")
