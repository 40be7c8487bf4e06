"""Whisper's text decoder.

Self-attention and cross-attention share one KV cache. A sequence's cross-attention keys and values
occupy the `WINDOW_FRAMES` slots before its `kv_offset`.
"""

from typing import Any, NamedTuple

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
from models.families.whisper.encoder import WINDOW_FRAMES
from models.layers.transformer import FeedForward
from models.layers.weights import Weights
from models.loading.checkpoint import Checkpoint


class AlignmentHead(NamedTuple):
    """A cross-attention head whose weights follow the position in the audio."""

    layer: int
    head: int


class DecoderLayer:
    """`x` is [tokens, width], updated in place. `kv_cache` is [2, heads, slots, head_dim]."""

    def __init__(self, weights: Weights, head_count: int) -> None:
        self._head_count = head_count
        self._self_residual = weights.load_residual("self_attn_layer_norm", "self_attn.out_proj")
        self._cross_residual = weights.load_residual(
            "encoder_attn_layer_norm", "encoder_attn.out_proj"
        )
        self._self_qkv = (weights / "self_attn").load_linear("q_proj", "k_proj", "v_proj")
        self._cross_query = (weights / "encoder_attn").load_linear("q_proj")
        self._cross_kv = (weights / "encoder_attn").load_linear("k_proj", "v_proj")
        self.feed_forward = FeedForward(weights)

    def write_cross_kv(
        self, encoder_output: Tensor, group_sizes: Tensor | None, kv_cache: Tensor, kv_slots: Tensor
    ) -> None:
        kv = self._cross_kv(encoder_output)
        if group_sizes is not None:
            kv = kv.repeat_interleave(group_sizes, 1)
        kv = kv.flatten(0, 1).unflatten(1, (2, self._head_count, -1))
        # The cost of an indexed write is per element, so view the data as 64-bit elements.
        kv_cache.view(torch.int64)[:, :, kv_slots] = kv.view(torch.int64).permute(1, 2, 0, 3)

    def apply_self_attention(
        self,
        x: Tensor,
        kv_cache: Tensor,
        *,
        kv_slots: Tensor,
        kv_offsets: Tensor,
        context_lengths: Tensor,
    ) -> None:
        qkv = self._self_qkv(self._self_residual.apply_norm(x))
        qkv = qkv.unflatten(1, (3, self._head_count, -1))
        kv_cache[:, :, kv_slots] = qkv[:, 1:].permute(1, 2, 0, 3)
        queries = qkv[:, 0].unflatten(0, (len(kv_offsets), -1))
        output = attend_to_cache(queries, kv_cache, kv_offsets, context_lengths, is_causal=True)
        self._self_residual.add_residual(x, output)

    def apply_cross_attention(
        self, x: Tensor, kv_cache: Tensor, *, kv_offsets: Tensor, context_lengths: Tensor
    ) -> Tensor:
        """Return the queries, [tokens, heads, head_dim]."""
        queries = self._cross_query(self._cross_residual.apply_norm(x))
        queries = queries.unflatten(1, (self._head_count, -1))
        row_queries = queries.unflatten(0, (len(kv_offsets), -1))
        output = attend_to_cache(
            row_queries, kv_cache, kv_offsets, context_lengths, is_causal=False
        )
        self._cross_residual.add_residual(x, output)
        return queries


class TextDecoder:
    """A `TextModel`. Its pool also stores each token's queries of the `alignment_heads`."""

    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, *, eos_token_id: int, max_sequences: int
    ) -> None:
        config, generation_config = checkpoint.config, checkpoint.generation_config
        logit_bias = torch.zeros(config.vocab_size)
        logit_bias[generation_config.suppress_tokens or []] = -torch.inf
        logit_bias[eos_token_id + 1 :] = -torch.inf  # special and timestamp tokens
        self.output_layer = weights.create_output_layer(weights["embed_tokens.weight"], logit_bias)
        self._embedding = weights.tie_embedding(weights["embed_tokens.weight"], self.output_layer)
        self._suppressed_first_tokens = weights.load_tensor(
            torch.tensor(generation_config.begin_suppress_tokens or [eos_token_id]), torch.int64
        )
        self._position_embedding = weights.load_tensor("embed_positions.weight")
        self._layers = [
            DecoderLayer(weights / "layers" / index, config.decoder_attention_heads)
            for index in range(config.decoder_layers)
        ]
        self._norm = weights.load_layer_norm("layer_norm")
        self.alignment_heads = _select_alignment_heads(generation_config, config)
        self.kv_pool = self._create_kv_pool(config, weights, max_sequences)

    def _create_kv_pool(self, config: Any, weights: Weights, max_sequences: int) -> Pool:
        head_dim = config.d_model // config.decoder_attention_heads
        specs = make_kv_specs(
            layer_count=config.decoder_layers,
            kv_head_count=config.decoder_attention_heads,
            head_dim=head_dim,
            hidden_size=config.d_model,
            dtype=weights.dtype,
        )
        specs["queries"] = TensorSpec((ROWS, len(self.alignment_heads), head_dim), weights.dtype)
        request = make_kv_capacity_request(
            specs,
            requested_slots=max_sequences * (WINDOW_FRAMES + config.max_target_positions // 2),
            max_sequence_slots=WINDOW_FRAMES + config.max_target_positions + KV_PADDING_SLOTS,
        )
        return weights.memory.create_pool("kv_cache", specs, request, scratch_rows=WINDOW_FRAMES)

    def write_cross_kv(
        self, encoder_output: Tensor, group_sizes: Tensor | None, kv_offsets: Tensor
    ) -> None:
        """Project the output of `AudioEncoder` into each sequence's cross-attention slots."""
        kv_slots = expand_indices(get_cross_kv_offsets(kv_offsets), WINDOW_FRAMES)
        for layer, kv_cache in zip(self._layers, self.kv_pool["kv"]):
            layer.write_cross_kv(encoder_output, group_sizes, kv_cache, kv_slots)

    def forward(self, tokens: Tensor, kv_offsets: Tensor, positions: Tensor) -> Tensor:
        kv_slots = expand_indices(kv_offsets + positions, tokens.shape[1])
        context_lengths = positions + 1
        cross_offsets = get_cross_kv_offsets(kv_offsets)
        cross_lengths = torch.full_like(kv_offsets, WINDOW_FRAMES)
        max_position = len(self._position_embedding) - 1  # padding tokens can exceed it
        token_positions = expand_indices(positions, tokens.shape[1]).clamp(max=max_position)
        x = self._embedding[tokens.flatten()] + self._position_embedding[token_positions]
        cross_queries = []
        for layer, kv_cache in zip(self._layers, self.kv_pool["kv"]):
            layer.apply_self_attention(
                x,
                kv_cache,
                kv_slots=kv_slots,
                kv_offsets=kv_offsets,
                context_lengths=context_lengths,
            )
            queries = layer.apply_cross_attention(
                x, kv_cache, kv_offsets=cross_offsets, context_lengths=cross_lengths
            )
            cross_queries.append(queries)
            layer.feed_forward.forward_inplace(x)
        # With the queries stored, word timestamps need no second decoder pass.
        alignment_queries = [cross_queries[layer][:, head] for layer, head in self.alignment_heads]
        self.kv_pool["queries"][kv_slots] = torch.stack(alignment_queries, 1)
        return self._norm(x)

    def compute_logits(self, hidden: Tensor, is_first_token: Tensor | None) -> Tensor:
        logits = self.output_layer(hidden)
        if is_first_token is not None:
            token_ids = self._suppressed_first_tokens
            masked = logits[:, token_ids].masked_fill_(is_first_token[:, None], -torch.inf)
            logits[:, token_ids] = masked
        return logits


def get_cross_kv_offsets(kv_offsets: Tensor) -> Tensor:
    """Return each sequence's first cross-attention slot. Padding rows get the scratch slots."""
    return (kv_offsets - WINDOW_FRAMES).clamp(min=0)


def _select_alignment_heads(generation_config: Any, config: Any) -> list[AlignmentHead]:
    """Return the checkpoint's valid alignment heads, or else all heads of the last two layers."""
    layers, heads = range(config.decoder_layers), range(config.decoder_attention_heads)
    listed = getattr(generation_config, "alignment_heads", None) or []
    valid = [
        AlignmentHead(layer, head) for layer, head in listed if layer in layers and head in heads
    ]
    return valid or [AlignmentHead(layer, head) for layer in layers[-2:] for head in heads]
