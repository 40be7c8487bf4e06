"""The pre-norm transformer layers of Whisper and of the Qwen3-ASR audio encoder."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from models.layers.weights import Weights

# [batch, frames, 3, heads, head_dim] -> [batch * frames, width]
AttentionFunction = Callable[[Tensor], Tensor]


def attend_bidirectional(qkv: Tensor, bias: Tensor | None) -> Tensor:
    """An `AttentionFunction` in which every frame attends to all, with `bias` added to scores."""
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    attention_output = F.scaled_dot_product_attention(queries, keys, values, bias)
    return attention_output.transpose(1, 2).flatten(2).flatten(0, 1)


class FeedForward:
    def __init__(self, weights: Weights) -> None:
        self._residual = weights.load_residual("final_layer_norm", "fc2")
        self._up_projection = weights.load_linear("fc1")

    def forward_inplace(self, x: Tensor) -> None:
        """Add the block's output to `x` [tokens, width]."""
        hidden = self._up_projection.forward_gelu(self._residual.apply_norm(x))
        self._residual.add_residual(x, hidden)


class EncoderLayer:
    def __init__(self, weights: Weights, head_count: int) -> None:
        self._head_count = head_count
        self._residual = weights.load_residual("self_attn_layer_norm", "self_attn.out_proj")
        self._qkv_projection = (weights / "self_attn").load_linear("q_proj", "k_proj", "v_proj")
        self._feed_forward = FeedForward(weights)

    def forward_inplace(self, x: Tensor, attention_fn: AttentionFunction) -> None:
        """Apply the layer to the contiguous `x` [batch, frames, width]."""
        tokens = x.view(-1, x.shape[2])
        qkv = self._qkv_projection(self._residual.apply_norm(x))
        attention_output = attention_fn(qkv.unflatten(2, (3, self._head_count, -1)))
        self._residual.add_residual(tokens, attention_output)
        self._feed_forward.forward_inplace(tokens)
