"""Loads either of the two layouts in which Qwen publishes each model.

transformers supports only the `-hf` layout. Given the original one, it silently builds a model of
the default size, so the config and the tensor names are converted here.
"""

from typing import Any

import transformers

from models.loading.checkpoint import Checkpoint

RECOGNIZER_ARCHITECTURE = "Qwen3ASRForConditionalGeneration"
ALIGNER_ARCHITECTURE = "Qwen3ASRForTokenClassification"

_AUDIO_CONFIG_KEYS = (
    "num_mel_bins", "encoder_layers", "encoder_attention_heads", "encoder_ffn_dim", "d_model",
    "output_dim", "n_window", "n_window_infer", "downsample_hidden_size",
)  # fmt: skip
_TEXT_CONFIG_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "rms_norm_eps", "max_position_embeddings",
)  # fmt: skip
_TENSOR_NAME_MAPPING = {
    r"^thinker\.audio_tower\.proj1\.": "model.multi_modal_projector.linear_1.",
    r"^thinker\.audio_tower\.proj2\.": "model.multi_modal_projector.linear_2.",
    r"^thinker\.audio_tower\.": "model.audio_tower.",
    r"^thinker\.model\.": "model.language_model.",
}


def is_aligner(checkpoint: Checkpoint) -> bool:
    config = checkpoint.read_json("config.json")
    return ALIGNER_ARCHITECTURE in config.get("architectures", ()) or bool(
        config.get("thinker_config", {}).get("classify_num")
    )


def load_transformers_model(checkpoint: Checkpoint, **options: Any) -> Any:
    """Load a recognizer or an aligner. `options` go to `from_pretrained`."""
    if is_aligner(checkpoint):
        architecture, output_prefix = ALIGNER_ARCHITECTURE, "score."
    else:
        architecture, output_prefix = RECOGNIZER_ARCHITECTURE, "lm_head."
    if thinker_config := checkpoint.read_json("config.json").get("thinker_config"):
        options["config"] = _convert_config(thinker_config)
        options["key_mapping"] = _TENSOR_NAME_MAPPING | {r"^thinker\.lm_head\.": output_prefix}
    return checkpoint.load_model(architecture, **options)


def _convert_config(thinker_config: dict[str, Any]) -> Any:
    audio_config, text_config = thinker_config["audio_config"], thinker_config["text_config"]
    # The three axes of its multimodal RoPE always have the same position, which is plain RoPE.
    rope_theta = text_config.get("rope_parameters", text_config)["rope_theta"]
    rope_config = {"rope_parameters": {"rope_type": "default", "rope_theta": rope_theta}}
    return transformers.Qwen3ASRConfig(
        audio_config={key: audio_config[key] for key in _AUDIO_CONFIG_KEYS},
        text_config={key: text_config[key] for key in _TEXT_CONFIG_KEYS} | rope_config,
        audio_token_id=thinker_config["audio_token_id"],
        tie_word_embeddings=False,  # the output weight is stored even if it equals the embedding
        num_labels=thinker_config.get("classify_num") or 2,
    )
