"""Reads a Nemotron checkpoint in transformers' format."""

from models.conformer.config import ConformerCheckpoint, ConformerConfig
from models.loading.checkpoint import Checkpoint
from models.loading.tokenizer import HuggingFaceTokenizer


def load_transformers_checkpoint(checkpoint: Checkpoint) -> ConformerCheckpoint:
    return ConformerCheckpoint(
        config=_read_config(checkpoint),
        tensors=checkpoint.load_model(checkpoint.config.architectures[0]).state_dict(),
        tokenizer=HuggingFaceTokenizer(checkpoint.directory),
    )


def _read_config(checkpoint: Checkpoint) -> ConformerConfig:
    config, processor_config = checkpoint.config, checkpoint.read_json("processor_config.json")
    encoder_config, feature_config = config.encoder_config, processor_config["feature_extractor"]
    prompt_ids = processor_config.get("prompt_dictionary", {})
    return ConformerConfig(
        left_context_frames={
            lookahead_frames + 1: encoder_config.sliding_window - 1
            for lookahead_frames in processor_config["supported_num_lookahead_tokens"]
        },
        encoder_layer_count=encoder_config.num_hidden_layers,
        mel_bin_count=encoder_config.num_mel_bins,
        fft_size=feature_config["n_fft"],
        preemphasis=feature_config["preemphasis"] or 0.0,
        scales_input=encoder_config.scale_input,
        blank_id=config.blank_token_id,
        predictor_layer_count=config.num_decoder_layers,
        max_symbols_per_frame=config.max_symbols_per_step,
        prompt_ids=prompt_ids,
        default_prompt_id=getattr(config, "default_prompt_id", 0),
        language=None if prompt_ids else "en",
    )
