"""PyTorch references of the operations that depend on clip boundaries. `kernels` has the Triton.

`start` and `stop` are the fields of `ClipBounds`. The output for a padding frame is finite, and
otherwise unspecified.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.layers.kernel_dispatch import dispatch_to_kernel


def _list_clips(start: Tensor, stop: Tensor) -> list[slice]:
    bounds = dict.fromkeys(zip(start.tolist(), stop.tolist()))
    return [slice(first, last) for first, last in bounds if last > first]


@dispatch_to_kernel
def attend(
    qkv: Tensor, position_keys: Tensor, position_bias: Tensor, start: Tensor, stop: Tensor
) -> Tensor:
    """Attention with relative positions within each clip. [frames, 3 * width] -> [frames, width]

    `position_keys` is [heads, head_dim, distances], and `position_bias` [heads, distances]. Their
    index `distances // 2 + j - i` is for query frame i and key frame j.
    """
    head_count, head_dim, distance_count = position_keys.shape
    output = qkv.new_zeros(len(qkv), head_count, head_dim)
    for clip in _list_clips(start, stop):
        queries, keys, values = qkv[clip].unflatten(1, (3, head_count, -1)).permute(1, 2, 0, 3)
        length, scale = queries.shape[1], head_dim**-0.5
        distances = slice(distance_count // 2 - length + 1, distance_count // 2 + length)
        by_distance = torch.baddbmm(
            position_bias[:, None, distances], queries, position_keys[:, :, distances]
        )
        # Row i starts at distance -i, so consecutive rows start one element less than a row apart.
        strides = (by_distance.stride(0), by_distance.stride(1) - 1, 1)
        position_scores = by_distance.as_strided((head_count, length, length), strides, length - 1)
        scores = torch.baddbmm(position_scores, queries, keys.mT, beta=scale, alpha=scale)
        output[clip] = (scores.softmax(2) @ values).transpose(0, 1)
    return output.flatten(1)


@dispatch_to_kernel
def convolve(x: Tensor, weight: Tensor, bias: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    """GLU, a centred depthwise convolution and SiLU. [frames, 2 * width] -> [frames, width]

    `weight` is [kernel_size, width]. The input is zero outside each clip.
    """
    (kernel_size, width), gated = weight.shape, F.glu(x)
    filters = weight.T.reshape(width, 1, kernel_size, 1)
    for clip in _list_clips(start, stop):
        channels_last = gated[None, clip, None].permute(0, 3, 1, 2)
        convolved = F.conv2d(channels_last, filters, bias, padding="same", groups=width)
        gated[clip] = convolved[0, :, :, 0].T
    return F.silu(gated, inplace=True)
