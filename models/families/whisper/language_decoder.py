"""The decoder step that detects the language of a window, and of each slice of it."""

import torch
from torch import Tensor

from models.autoregressive.kv_cache import expand_indices
from models.families.whisper.encoder import WINDOW_FRAMES
from models.families.whisper.text_decoder import TextDecoder, get_cross_kv_offsets
from models.redecoding.interface import LANGUAGE_SLICE_SECONDS
from models.types import MAX_WINDOW_SAMPLES, SAMPLE_RATE

# Each slice uses one of a sequence's `KV_PADDING_SLOTS`.
WINDOW_SLICES = MAX_WINDOW_SAMPLES // (LANGUAGE_SLICE_SECONDS * SAMPLE_RATE)
SLICE_FRAMES = WINDOW_FRAMES // WINDOW_SLICES


class LanguageDecoder(TextDecoder):
    """Encoder frames carry their own language, so a slice needs no encoder pass of its own."""

    def forward_first_token(self, token_id: int, kv_offsets: Tensor, slice_count: int) -> Tensor:
        """Run `token_id` at position 0, and return [rows * (1 + slice_count), hidden_size].

        A row's first copy attends to its whole window, and each other copy to one slice.
        """
        indices = torch.arange(1 + slice_count, device=kv_offsets.device)
        start_frames = (indices - 1).clamp(min=0) * SLICE_FRAMES
        cross_offsets = (get_cross_kv_offsets(kv_offsets)[:, None] + start_frames).flatten()
        cross_lengths = torch.where(indices > 0, SLICE_FRAMES, WINDOW_FRAMES).repeat(
            len(kv_offsets)
        )
        kv_slots = expand_indices(kv_offsets, 1 + slice_count)
        context_lengths = torch.ones_like(kv_slots)
        x = self._embedding[torch.full_like(kv_slots, token_id)] + self._position_embedding[0]
        for layer, kv_cache in zip(self._layers, self.kv_pool["kv"]):
            layer.apply_self_attention(
                x, kv_cache, kv_slots=kv_slots, kv_offsets=kv_slots, context_lengths=context_lengths
            )
            layer.apply_cross_attention(
                x, kv_cache, kv_offsets=cross_offsets, context_lengths=cross_lengths
            )
            layer.feed_forward.forward_inplace(x)
        return self._norm(x)
