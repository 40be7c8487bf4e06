"""The PyTorch reference of the decoder's fused operations. `kernels` has the Triton versions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.layers.kernel_dispatch import dispatch_to_kernel


@dispatch_to_kernel
def attend_to_cache(
    queries: Tensor, kv_cache: Tensor, kv_offsets: Tensor, context_lengths: Tensor, is_causal: bool
) -> Tensor:
    """Compute grouped-query attention over `kv_cache` [2, kv_heads, slots, head_dim], in place.

    `queries` is [rows, tokens, heads, head_dim]. The first query of row `i` attends to
    `context_lengths[i]` slots, starting at `kv_offsets[i]`. With `is_causal`, each later query
    attends to one more. Returns [rows * tokens, heads * head_dim].
    """
    token_count, outputs = queries.shape[1], []
    rows = zip(queries.transpose(1, 2), kv_offsets.tolist(), context_lengths.tolist())
    for row_queries, kv_offset, context_length in rows:
        key_count, mask = context_length, None
        if is_causal and token_count > 1:
            key_count += token_count - 1
            mask = queries.new_ones(token_count, key_count, dtype=torch.bool)
            mask = mask.tril(context_length - 1)
        keys, values = kv_cache[:, None, :, kv_offset : kv_offset + key_count]
        outputs.append(
            F.scaled_dot_product_attention(row_queries[None], keys, values, mask, enable_gqa=True)
        )
    return torch.cat(outputs).transpose(1, 2).flatten(2).flatten(0, 1)
