# mypy: disable-error-code="no-untyped-def"
"""The online softmax update that every attention kernel uses."""

import triton
import triton.language as tl


def get_dot_block_size(size: int) -> int:
    """Return the smallest block dimension of at least `size` that `tl.dot` accepts."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def update_online_softmax(scores, values, max_score, weight_sum, accumulator):
    """Add one block of keys. The attention output so far is `accumulator / weight_sum`."""
    new_max = tl.maximum(max_score, tl.max(scores, 1, keep_dims=True))
    weights, rescale = tl.exp(scores - new_max), tl.exp(max_score - new_max)
    weight_sum = weight_sum * rescale + tl.sum(weights, 1, keep_dims=True)
    accumulator = accumulator * rescale + tl.dot(
        weights.to(values.dtype), values, input_precision="ieee"
    )
    return new_max, weight_sum, accumulator
