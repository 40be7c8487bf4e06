"""Checkpoints with the real models' architectures and random weights."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from models.types import SAMPLE_RATE
from tests.support.data import make_synthetic_audio

# By variant. "lookahead_frames" lists the supported lookaheads in frames, with the default first.
NEMOTRON_VARIANTS = {
    "english": {
        "class_prefix": "NemotronAsrStreaming",
        "sliding_window": 71,
        "lookahead_frames": [13, 6, 1, 0],
        "vocab_size": 1025,
    },
    "3.5": {
        "class_prefix": "Nemotron3_5Asr",
        "sliding_window": 57,
        "lookahead_frames": [3, 0, 6, 13],
        "vocab_size": 13088,
    },
}
PARAKEET_HEADS = ("tdt", "rnnt", "ctc")
PARAKEET_BLANK_ID = 128
PARAKEET_CONTROL_TOKEN_ID = 1
PARAKEET_ENCODER_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "num_attention_heads": 4,
    "intermediate_size": 192,
    "subsampling_conv_channels": 16,
    "num_mel_bins": 128,
    "attention_bias": False,
    "convolution_bias": False,
    "scale_input": False,
}
QWEN_SMALL_WIDTHS = {
    "audio": {"d_model": 896, "encoder_attention_heads": 14, "encoder_ffn_dim": 3584},
    "text": {"hidden_size": 1024, "intermediate_size": 3072},
}
QWEN_LARGE_WIDTHS = {
    "audio": {"d_model": 1024, "encoder_attention_heads": 16, "encoder_ffn_dim": 4096},
    "text": {"hidden_size": 2048, "intermediate_size": 6144},
}
# A substring of a tensor's name in transformers -> its replacement in Qwen's original layout.
QWEN_ORIGINAL_TENSOR_NAMES = {
    "multi_modal_projector.linear_": "audio_tower.proj",
    "language_model": "model",
}


def randomize_parameters(model):
    """Also randomise biases and norm weights, whose defaults of 0 and 1 would hide errors."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or "bias" in name:
            parameter.normal_(1.0 if "weight" in name else 0.0, 0.2)
        elif "embed_positions" not in name:
            parameter.normal_(0.0, 1.0 if "embedding" in name else parameter[0].numel() ** -0.5)
    return model.eval()


def make_random_nemotron(output_directory, variant, layers, device_type="cpu", **encoder_overrides):
    """Save and return one of `NEMOTRON_VARIANTS`, with `layers` encoder layers."""
    spec = NEMOTRON_VARIANTS[variant]
    encoder_config = {
        "num_hidden_layers": layers,
        "hidden_size": 1024,
        "num_attention_heads": 8,
        "intermediate_size": 4096,
        "num_mel_bins": 128,
        "attention_bias": False,
        "convolution_bias": False,
        "scale_input": False,
        "sliding_window": spec["sliding_window"],
        "supported_num_lookahead_tokens": spec["lookahead_frames"],
        "default_num_lookahead_tokens": spec["lookahead_frames"][0],
    }
    blank_token_id = spec["vocab_size"] - 1
    config = getattr(transformers, f"{spec['class_prefix']}Config")(
        encoder_config=encoder_config | encoder_overrides,
        vocab_size=spec["vocab_size"],
        blank_token_id=blank_token_id,
        decoder_hidden_size=640,
    )
    model_class = getattr(transformers, f"{spec['class_prefix']}ForRNNT")
    torch.manual_seed(0)
    # Small models use the CPU's generator, so that their weights are the same on every device.
    with torch.device(device_type if layers > 2 else "cpu"):
        model = randomize_parameters(model_class(config)).to(device_type)
    model.encoder.subsampling.conv_in.weight /= 8  # log-mel features are far from unit scale
    model.generation_config.decoder_start_token_id = blank_token_id
    model.save_pretrained(output_directory)
    _save_nemotron_processor(output_directory, variant)
    return model


def _save_nemotron_processor(output_directory, variant):
    spec = NEMOTRON_VARIANTS[variant]
    vocabulary = [(f"▁w{token_id}", -1.0) for token_id in range(spec["vocab_size"] - 1)]
    tokenizer = Tokenizer(models.Unigram(vocabulary, unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    fast_tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    fast_tokenizer.save_pretrained(output_directory)
    processor_config = {
        "feature_extractor": {"n_fft": 512, "preemphasis": 0.97},
        "supported_num_lookahead_tokens": spec["lookahead_frames"],
    }
    if variant == "3.5":
        processor_config["prompt_dictionary"] = {"auto": 101, "en-US": 0, "de-DE": 9}
    _write_json(output_directory / "processor_config.json", processor_config)


@torch.no_grad()
def make_random_parakeet(output_directory, head="tdt", **encoder_overrides):
    """Save and return a small model with one of `PARAKEET_HEADS`. Token `i` is the word `wi`."""
    config = {
        "encoder_config": PARAKEET_ENCODER_CONFIG | encoder_overrides,
        "vocab_size": PARAKEET_BLANK_ID + 1,
        "pad_token_id": PARAKEET_BLANK_ID,
    }
    if head != "ctc":
        config |= {"blank_token_id": PARAKEET_BLANK_ID, "decoder_hidden_size": 64}
        # transformers ignores the limit for TDT, so it must be out of reach.
        config["max_symbols_per_step"] = 100 if head == "tdt" else 3
    config_class = getattr(transformers, f"Parakeet{head.upper()}Config")
    model_class = getattr(transformers, f"ParakeetFor{head.upper()}")
    torch.manual_seed(0)
    model = randomize_parameters(model_class(config_class(**config)))
    for layer in model.encoder.layers:
        layer.conv.norm.running_mean.normal_(0.0, 0.3)
        layer.conv.norm.running_var.uniform_(0.2, 2.0)
    extractor = transformers.ParakeetFeatureExtractor(model.config.encoder_config.num_mel_bins)
    _calibrate_parakeet_head(model, head, extractor)
    if head != "ctc":
        model.generation_config.decoder_start_token_id = PARAKEET_BLANK_ID
    if head == "tdt":
        duration_ids = range(PARAKEET_BLANK_ID + 1, len(model.joint.head.bias))
        model.generation_config.suppress_tokens = list(duration_ids)
    model.save_pretrained(output_directory)
    _save_parakeet_processor(output_directory, extractor)
    return model


def _calibrate_parakeet_head(model, head, extractor):
    """Centre the head on the encoder's output, so that it emits blanks and varied tokens."""
    audio = make_synthetic_audio(5 * SAMPLE_RATE) / 32768
    inputs = extractor(audio, sampling_rate=SAMPLE_RATE, return_tensors="pt")
    frames = model.encoder(**inputs).last_hidden_state[0]
    if head == "ctc":
        _standardize_outputs(model.ctc_head, frames)
        model.ctc_head.bias[PARAKEET_BLANK_ID] += 2.2
        return
    _standardize_outputs(model.encoder_projector, frames)
    model.decoder.decoder_projector.weight *= 8  # so that a token depends on the previous ones
    predictions = model.decoder(torch.randint(PARAKEET_BLANK_ID, (1, len(frames))))[0]
    _standardize_outputs(model.joint.head, (model.encoder_projector(frames) + predictions).relu())
    model.joint.head.bias[PARAKEET_BLANK_ID] += 2.2 if head == "tdt" else 3.0
    if head == "tdt":  # a duration of 0 must be rare, or decoding stays on one frame
        model.joint.head.bias[PARAKEET_BLANK_ID + 1] -= 1.2


def _standardize_outputs(layer, inputs):
    """Give the outputs of a linear `layer` zero mean and unit variance on `inputs`."""
    weight = layer.weight.flatten(1)
    weight /= (inputs @ weight.T).std(0)[:, None]
    layer.bias.copy_(-weight @ inputs.mean(0))


def _save_parakeet_processor(output_directory, extractor):
    pieces = ["<unk>", "<|nospeech|>", *(f"▁w{index}" for index in range(2, PARAKEET_BLANK_ID))]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_tokens([pieces[PARAKEET_CONTROL_TOKEN_ID]])  # not special, as in the real model
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>"
    )
    transformers.ParakeetProcessor(extractor, tokenizer).save_pretrained(output_directory)


@torch.no_grad()
def make_random_whisper(
    output_directory, base_checkpoint, device_type="cpu", half=False, **config_overrides
):
    """Save and return a model with the tokenizer and special tokens of `base_checkpoint`."""
    config = transformers.AutoConfig.from_pretrained(base_checkpoint, **config_overrides)
    torch.manual_seed(0)
    with torch.device(device_type):
        model = randomize_parameters(transformers.WhisperForConditionalGeneration(config))
    model.generation_config = transformers.GenerationConfig.from_pretrained(base_checkpoint)
    if half:
        model.half()
    model.save_pretrained(output_directory)
    transformers.AutoTokenizer.from_pretrained(base_checkpoint).save_pretrained(output_directory)
    return model


def make_random_qwen(
    output_directory, base_checkpoint, device_type="cpu", large=False, layers=(2, 2), aligner=False
):
    """Save and return (model, processor), with the processor of `base_checkpoint`.

    `layers` is (audio layers, text layers). With `aligner`, the model is a forced aligner.
    """
    widths = QWEN_LARGE_WIDTHS if large else QWEN_SMALL_WIDTHS
    audio_layers, text_layers = layers
    audio_config = widths["audio"] | {
        "output_dim": widths["text"]["hidden_size"],
        "encoder_layers": audio_layers,
    }
    text_config = widths["text"] | {
        "num_hidden_layers": text_layers,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 1000,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    processor = transformers.AutoProcessor.from_pretrained(base_checkpoint)
    processor.tokenizer.add_tokens(["<timestamp>"])
    if aligner:
        model_class, head_config = transformers.Qwen3ASRForTokenClassification, {"num_labels": 60}
    else:
        model_class, head_config = transformers.Qwen3ASRForConditionalGeneration, {}
    config = transformers.Qwen3ASRConfig(
        audio_config=audio_config,
        text_config=text_config,
        audio_token_id=processor.audio_token_id,
        **head_config,
    )
    torch.manual_seed(0)
    with torch.device(device_type):
        model = randomize_parameters(model_class(config))
    model.save_pretrained(output_directory)
    processor.save_pretrained(output_directory)
    return model, processor


def convert_to_original_layout(source_directory, output_directory):
    """Convert a Qwen checkpoint from transformers' layout to the one that Qwen publishes.

    That layout has a nested config, other tensor names, two shards and an explicit output head.
    """
    output_directory.mkdir()
    tensors = load_file(source_directory / "model.safetensors")
    config = _convert_qwen_config(_read_json(source_directory / "config.json"), tensors)
    _write_json(output_directory / "config.json", config)
    _save_original_qwen_weights(tensors, output_directory)
    _save_original_qwen_tokenizer(source_directory, output_directory)
    return output_directory


def _convert_qwen_config(config, tensors):
    text_config = config["text_config"]
    text_config["rope_theta"] = text_config.pop("rope_parameters")["rope_theta"]
    text_config["rope_scaling"] = {
        "mrope_section": [24, 20, 20],
        "interleaved": True,
        "rope_type": "default",
    }
    thinker_config = {key: config[key] for key in ("audio_config", "text_config", "audio_token_id")}
    if "score.weight" in tensors:
        thinker_config["classify_num"] = len(tensors["score.weight"])
    return {
        "model_type": "qwen3_asr",
        "thinker_config": thinker_config,
        "architectures": ["Qwen3ASRForConditionalGeneration"],
    }


def _save_original_qwen_weights(tensors, output_directory):
    embedding_weight = tensors["model.language_model.embed_tokens.weight"]
    text_shard = {"thinker.lm_head.weight": tensors.pop("score.weight", embedding_weight.clone())}
    audio_shard = {}
    for name, tensor in tensors.items():
        for transformers_name, original_name in QWEN_ORIGINAL_TENSOR_NAMES.items():
            name = name.replace(transformers_name, original_name)
        shard = audio_shard if "audio_tower" in name else text_shard
        shard["thinker" + name.removeprefix("model")] = tensor

    weight_map = {}
    for shard_number, shard in enumerate([text_shard, audio_shard], start=1):
        file_name = f"model-{shard_number:05}-of-00002.safetensors"
        save_file(shard, output_directory / file_name)
        weight_map |= dict.fromkeys(shard, file_name)
    index = {"metadata": {}, "weight_map": weight_map}
    _write_json(output_directory / "model.safetensors.index.json", index)


def _save_original_qwen_tokenizer(source_directory, output_directory):
    tokenizer = _read_json(source_directory / "tokenizer.json")
    _write_json(output_directory / "vocab.json", tokenizer["model"]["vocab"])
    merges = ["#version: 0.2", *(" ".join(pair) for pair in tokenizer["model"]["merges"])]
    (output_directory / "merges.txt").write_text("\n".join(merges), encoding="utf-8")

    tokenizer_config = _read_json(source_directory / "tokenizer_config.json")
    tokenizer_config["added_tokens_decoder"] = {
        token.pop("id"): token for token in tokenizer["added_tokens"]
    }
    _write_json(output_directory / "tokenizer_config.json", tokenizer_config)
    chat_template = (source_directory / "chat_template.jinja").read_text()
    _write_json(output_directory / "chat_template.json", {"chat_template": chat_template})


def _read_json(path):
    return json.loads(path.read_bytes())


def _write_json(path, value):
    path.write_text(json.dumps(value))
