"""The settings in NeMo's `model_config.yaml` that determine what a model computes.

The field names and defaults are NeMo's. A value that Keel does not implement fails validation.
"""

from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from models.loading.checkpoint import CheckpointError
from models.text.validation import format_validation_error


def _require_one_of(*values: object) -> BeforeValidator:
    """Return a validator that accepts only `values`. Its error message names the first."""

    def check_value(value: object) -> object:
        if value not in values:
            raise ValueError(f"Input should be {values[0]!r}")
        return value

    return BeforeValidator(check_value)


def _wrap_single_pair(sizes: Any) -> Any:
    """`att_context_size` is either one [left, right] pair of frame counts, or a list of pairs."""
    return [sizes] if sizes and isinstance(sizes[0], int) else sizes


class ConfigSection(BaseModel, validate_default=True, protected_namespaces=()):
    pass


class PreprocessorConfig(ConfigSection):
    features: int = 64
    n_fft: int | None = Field(None, ge=400)
    preemph: float | None = 0.97
    sample_rate: Literal[16_000] = 16_000
    window: Literal["hann"] = "hann"
    window_size: Annotated[float, _require_one_of(0.025)] = 0.02
    window_stride: Annotated[float, _require_one_of(0.01)] = 0.01
    lowfreq: Literal[0] = 0
    highfreq: Annotated[float | None, _require_one_of(None, 8000)] = None
    log: Literal[True] = True
    log_zero_guard_type: Literal["add"] = "add"
    log_zero_guard_value: Annotated[float, _require_one_of(2**-24)] = 2**-24
    mag_power: Annotated[float, _require_one_of(2)] = 2
    mel_norm: Literal["slaney"] = "slaney"
    frame_splicing: Literal[1] = 1
    exact_pad: Literal[False] = False


class CacheAwarePreprocessorConfig(PreprocessorConfig):
    # NeMo's normalisation modes need the whole recording, which a live stream does not have.
    normalize: Annotated[Any, _require_one_of("NA", "None", "none", "", None, False)] = (
        "per_feature"
    )


class FullContextPreprocessorConfig(PreprocessorConfig):
    normalize: Literal["per_feature"] = "per_feature"


class EncoderConfig(ConfigSection):
    n_layers: int
    xscaling: bool = True
    subsampling: Annotated[str, _require_one_of("dw_striding")] = "striding"
    subsampling_factor: Annotated[int, _require_one_of(8)] = 4
    self_attention_model: Literal["rel_pos"] = "rel_pos"
    feat_out: Literal[-1] = -1
    reduction: None = None


class CacheAwareEncoderConfig(EncoderConfig):
    att_context_size: Annotated[
        list[tuple[NonNegativeInt, NonNegativeInt]],
        BeforeValidator(_wrap_single_pair),
        Field(min_length=1),
    ]
    conv_norm_type: Annotated[str, _require_one_of("layer_norm")] = "batch_norm"


class FullContextEncoderConfig(EncoderConfig):
    att_context_style: Literal["regular"] = "regular"
    att_context_size: Annotated[Any, _require_one_of([-1, -1], [[-1, -1]], None)] = None
    causal_downsampling: Literal[False] = False
    conv_norm_type: Literal["batch_norm"] = "batch_norm"
    conv_context_style: Literal["regular"] = "regular"
    conv_kernel_size: int = 31
    conv_context_size: Any = None

    @field_validator("conv_context_size")
    @classmethod
    def _require_centered_context(cls, value: Any, info: ValidationInfo) -> Any:
        centered = [info.data.get("conv_kernel_size", 0) // 2] * 2
        if value not in (None, centered):
            raise ValueError(f"Input should be None or {centered}")
        return value


class PredictorConfig(ConfigSection):
    pred_rnn_layers: int = 0
    rnn_hidden_size: Literal[-1] = -1


class DecoderConfig(ConfigSection):
    prednet: PredictorConfig = PredictorConfig()
    normalization_mode: None = None
    blank_as_pad: Literal[True] = True


class JointNetConfig(ConfigSection):
    activation: Literal["relu"] = "relu"


class JointConfig(ConfigSection):
    jointnet: JointNetConfig = JointNetConfig()
    num_extra_outputs: NonNegativeInt = 0  # nonzero in TDT and multi-blank models


class GreedyConfig(ConfigSection):
    max_symbols: int | None = Field(
        None, validation_alias=AliasChoices("max_symbols", "max_symbols_per_step")
    )


class DecodingConfig(ConfigSection):
    greedy: GreedyConfig = GreedyConfig()
    durations: list[NonNegativeInt] | None = None  # of a TDT model


class TokenizerConfig(ConfigSection):
    type: Literal["bpe"]
    model_path: str = "tokenizer.model"


class ModelDefaults(ConfigSection):
    prompt_dictionary: dict[str, int] = {}


class FullContextModelDefaults(ModelDefaults):
    initialize_prompt_feature: Literal[False] = False


class NemoConfig(ConfigSection):
    encoder: EncoderConfig
    preprocessor: PreprocessorConfig
    tokenizer: TokenizerConfig
    decoder: DecoderConfig
    joint: JointConfig = JointConfig()
    decoding: DecodingConfig = DecodingConfig()
    model_defaults: ModelDefaults = ModelDefaults()

    @property
    def left_context_frames(self) -> dict[int, int]:
        """See `ConformerConfig`."""
        return {}

    @property
    def durations(self) -> tuple[int, ...]:
        """See `ConformerConfig`."""
        return ()


class CacheAwareConfig(NemoConfig):
    encoder: CacheAwareEncoderConfig
    preprocessor: CacheAwarePreprocessorConfig

    @property
    def left_context_frames(self) -> dict[int, int]:
        return {lookahead + 1: left for left, lookahead in self.encoder.att_context_size}


class FullContextConfig(NemoConfig):
    encoder: FullContextEncoderConfig
    preprocessor: FullContextPreprocessorConfig
    model_defaults: FullContextModelDefaults = FullContextModelDefaults()

    @property
    def durations(self) -> tuple[int, ...]:
        return tuple(self.decoding.durations or ())


def parse_nemo_config(model_name: str, document: Any) -> NemoConfig:
    """Validate a parsed YAML `document`. Raises `CheckpointError` naming an unsupported setting."""
    encoder = document.get("encoder") if isinstance(document, dict) else None
    target = encoder.get("_target_") if isinstance(encoder, dict) else None
    if not encoder or not str(target).endswith(".ConformerEncoder"):
        raise CheckpointError(f"{model_name} is not supported: it has no Conformer encoder")
    is_cache_aware = _has_chunked_attention(encoder)
    if is_cache_aware and (reason := _get_non_streaming_reason(encoder)):
        raise CheckpointError(f"{model_name} is not a cache-aware streaming model: {reason}")
    try:
        config = (CacheAwareConfig if is_cache_aware else FullContextConfig).model_validate(
            document
        )
    except ValidationError as error:
        problem, details = format_validation_error(error)[0], error.errors()[0]
        value = "missing" if details["type"] == "missing" else repr(details["input"])
        raise CheckpointError(
            f"{model_name} is not supported: its {problem.field} is {value}. {problem.message}"
        ) from None
    if (output_count := config.joint.num_extra_outputs) != len(config.durations):
        raise CheckpointError(
            f"{model_name} is not supported: its joint.num_extra_outputs is {output_count}. Input "
            "should be 0, or the length of decoding.durations in a full-context TDT model"
        )
    return config


def _has_chunked_attention(encoder: dict[str, Any]) -> bool:
    # Without lookahead, a per-frame context limit is equivalent to chunks of one frame.
    context_size = encoder.get("att_context_size")
    is_causal = isinstance(context_size, list) and context_size[1:] == [0]
    return is_causal or encoder.get("att_context_style") == "chunked_limited"


def _get_non_streaming_reason(encoder: dict[str, Any]) -> str | None:
    """Return why the convolutions of the `encoder` section are not causal, or None if they are."""
    if not encoder.get("causal_downsampling"):
        return "its causal_downsampling is off"
    causal_conv_context = [encoder.get("conv_kernel_size", 31) - 1, 0]
    if encoder.get("conv_context_size") not in ("causal", causal_conv_context):
        return "its conv_context_size is not causal"
    return None
