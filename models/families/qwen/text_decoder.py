"""The Qwen3 text decoder, whose prompt contains audio embeddings."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cuda_cache.arena import ROWS, Pool, TensorSpec
from models.autoregressive.kv_cache import (
    KV_PADDING_SLOTS,
    expand_indices,
    make_kv_capacity_request,
    make_kv_specs,
)
from models.autoregressive.ops import attend_to_cache
from models.families.qwen.ops import apply_rope_and_write_kv
from models.layers.linear import Linear
from models.layers.weights import Weights

AUDIO_PLACEHOLDER_ID = -1  # a token whose embedding is in its slot of the pool tensor `audio`
MAX_TEXT_TOKENS = 3072  # of prompt and output together, without the audio tokens
TYPICAL_SEQUENCE_SLOTS = 672  # for 30 s of audio and a typical output


@dataclass(frozen=True, kw_only=True)
class AttentionMetadata:
    """The inputs that all layers of one forward pass share."""

    rope_cos_sin: Tensor  # [tokens, 2, head_dim / 2]
    kv_slots: Tensor  # [tokens]
    kv_offsets: Tensor  # [rows]
    context_lengths: Tensor  # [rows], for each row's first token


class DecoderLayer:
    def __init__(self, weights: Weights, config: Any) -> None:
        attention = weights / "self_attn"
        self._head_dim = config.head_dim
        self._epsilon = config.rms_norm_eps
        self._attention_norm = weights.load_rms_norm("input_layernorm", self._epsilon)
        self._qkv_projection = attention.load_linear("q_proj", "k_proj", "v_proj")
        self._output_projection = attention.load_linear("o_proj")
        self._qk_norm_scales = weights.load_tensor(
            torch.stack([attention["q_norm.weight"], attention["k_norm.weight"]])
        )
        self._mlp_norm = weights.load_rms_norm("post_attention_layernorm", self._epsilon)
        self._gate_up_projection = weights.load_linear("mlp.gate_proj", "mlp.up_proj")
        self._down_projection = weights.load_linear("mlp.down_proj")

    def forward_inplace(self, x: Tensor, kv_cache: Tensor, metadata: AttentionMetadata) -> None:
        """Update `x` [tokens, hidden_size] and `kv_cache` [2, kv_heads, slots, head_dim]."""
        qkv = self._qkv_projection.forward_normalized(x, self._attention_norm)
        queries = apply_rope_and_write_kv(
            qkv.unflatten(1, (-1, self._head_dim)),
            norm_scales=self._qk_norm_scales,
            rope_cos_sin=metadata.rope_cos_sin,
            kv_cache=kv_cache,
            kv_slots=metadata.kv_slots,
            epsilon=self._epsilon,
        )
        queries = queries.unflatten(0, (len(metadata.kv_offsets), -1))
        attention_output = attend_to_cache(
            queries, kv_cache, metadata.kv_offsets, metadata.context_lengths, is_causal=True
        )
        self._output_projection.accumulate(x, attention_output)
        hidden = self._gate_up_projection.forward_swiglu(x, self._mlp_norm)
        self._down_projection.accumulate(x, hidden)


class TextDecoder:
    """A `TextModel`. In an aligner, its logits are over timestamp classes instead of tokens."""

    def __init__(
        self, weights: Weights, config: Any, *, max_audio_tokens: int, max_sequences: int
    ) -> None:
        language_model = weights / "model.language_model"
        self._layers = [
            DecoderLayer(language_model / "layers" / index, config)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = language_model.load_rms_norm("norm", config.rms_norm_eps)
        self._embedding, self._output_layer = _load_embedding_and_output_layer(weights)
        max_positions = max_audio_tokens + MAX_TEXT_TOKENS + KV_PADDING_SLOTS
        self.kv_pool = _create_kv_pool(weights, config, max_sequences, max_positions)
        self._rope_table = weights.load_tensor(
            _make_rope_table(config, max_positions), torch.float32
        )

    def forward(self, tokens: Tensor, kv_offsets: Tensor, positions: Tensor) -> Tensor:
        tokens_per_row = tokens.shape[1]
        metadata = AttentionMetadata(
            kv_slots=expand_indices(kv_offsets + positions, tokens_per_row),
            kv_offsets=kv_offsets,
            context_lengths=positions + 1,
            rope_cos_sin=self._rope_table[expand_indices(positions, tokens_per_row)],
        )
        token_ids = tokens.flatten()
        x = self._embedding[token_ids]
        if tokens_per_row > 1:  # only a prefill contains audio
            is_text = token_ids[:, None] != AUDIO_PLACEHOLDER_ID
            x = x.where(is_text, self.kv_pool["audio"][metadata.kv_slots])
        for layer, kv_cache in zip(self._layers, self.kv_pool["kv"]):
            layer.forward_inplace(x, kv_cache, metadata)
        return self._norm(x)

    def compute_logits(self, hidden: Tensor, is_first_token: Tensor | None) -> Tensor:
        return self._output_layer(hidden)


def _load_embedding_and_output_layer(weights: Weights) -> tuple[Tensor, Linear]:
    output_name = "score" if "score.weight" in weights else "lm_head"
    output_weight = weights[f"{output_name}.weight"]
    output_layer = weights.create_output_layer(output_weight, weights.get_bias(output_name))
    embedding = weights["model.language_model.embed_tokens.weight"]
    if output_weight.equal(embedding):
        return weights.tie_embedding(embedding, output_layer), output_layer
    return weights.load_tensor(embedding), output_layer


def _create_kv_pool(weights: Weights, config: Any, max_sequences: int, max_positions: int) -> Pool:
    specs = make_kv_specs(
        layer_count=config.num_hidden_layers,
        kv_head_count=config.num_key_value_heads,
        head_dim=config.head_dim,
        hidden_size=config.hidden_size,
        dtype=weights.dtype,
    )
    specs["audio"] = TensorSpec((ROWS, config.hidden_size), weights.dtype)
    request = make_kv_capacity_request(
        specs,
        requested_slots=max_sequences * TYPICAL_SEQUENCE_SLOTS,
        max_sequence_slots=max_positions,
    )
    return weights.memory.create_pool("kv_cache", specs, request, scratch_rows=KV_PADDING_SLOTS)


def _make_rope_table(config: Any, position_count: int) -> Tensor:
    """Return the cosines and sines of each position, [position_count, 2, head_dim / 2]."""
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    frequencies = 1 / config.rope_parameters["rope_theta"] ** exponents
    angles = torch.arange(position_count)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], 1)
