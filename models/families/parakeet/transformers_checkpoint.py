"""Reads a Parakeet checkpoint in transformers' format."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor

from models.conformer.config import ConformerCheckpoint, ConformerConfig
from models.loading.checkpoint import Checkpoint, CheckpointError
from models.loading.tokenizer import HuggingFaceTokenizer

# The index of each convolution in transformers' subsampling -> its name in `Subsampling`.
SUBSAMPLING_LAYER_NAMES = {
    0: "conv_in",
    2: "layers.0.depthwise_conv",
    3: "layers.0.pointwise_conv",
    5: "layers.1.depthwise_conv",
    6: "layers.1.pointwise_conv",
}
REQUIRED_ENCODER_SETTINGS = {
    "hidden_act": "silu",
    "subsampling_factor": 8,
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}


def load_transformers_checkpoint(checkpoint: Checkpoint) -> ConformerCheckpoint:
    return ConformerCheckpoint(
        config=_read_config(checkpoint),
        tensors=_rename_subsampling(checkpoint.open_tensors()),
        tokenizer=HuggingFaceTokenizer(checkpoint.directory),
    )


def _rename_subsampling(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    renamed = {
        f"encoder.subsampling.{layer_name}.{parameter}": tensors[name]
        for index, layer_name in SUBSAMPLING_LAYER_NAMES.items()
        for parameter in ("weight", "bias")
        if (name := f"encoder.subsampling.layers.{index}.{parameter}") in tensors
    }
    return ChainMap(renamed, tensors)  # type: ignore[arg-type]  # it never writes to `tensors`


def _read_config(checkpoint: Checkpoint) -> ConformerConfig:
    config, encoder_config = checkpoint.config, checkpoint.config.encoder_config
    _check_encoder_config(checkpoint.name, encoder_config)
    features, _ = transformers.FeatureExtractionMixin.get_feature_extractor_dict(
        checkpoint.directory
    )
    is_ctc = config.model_type == "parakeet_ctc"
    return ConformerConfig(
        encoder_layer_count=encoder_config.num_hidden_layers,
        mel_bin_count=encoder_config.num_mel_bins,
        fft_size=features["n_fft"],
        preemphasis=features["preemphasis"] or 0.0,
        scales_input=encoder_config.scale_input,
        blank_id=config.pad_token_id if is_ctc else config.blank_token_id,
        predictor_layer_count=0 if is_ctc else config.num_decoder_layers,
        max_symbols_per_frame=1 if is_ctc else config.max_symbols_per_step,
        durations=tuple(getattr(config, "durations", ())),
    )


def _check_encoder_config(model_name: str, encoder_config: Any) -> None:
    for setting, expected in REQUIRED_ENCODER_SETTINGS.items():
        if (actual := getattr(encoder_config, setting)) != expected:
            raise CheckpointError(
                f"{model_name} is not supported: its {setting} is {actual!r}, not {expected!r}"
            )
