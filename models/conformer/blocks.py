"""The parts that every FastConformer encoder has. Hidden states `x` are [frames, width]."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from cuda_cache.memory import MemoryScope
from models.audio.gain import FULL_SCALE
from models.conformer.config import ConformerConfig
from models.features.mel import HOP_SAMPLES, MelPower
from models.layers.weights import Weights

ENCODER_FRAME_SAMPLES = 8 * HOP_SAMPLES
LOG_ZERO_GUARD = 2**-24  # added to the mel power before the logarithm

StateT = TypeVar("StateT", contravariant=True)


class ConformerFeatures:
    """NeMo's log-mel features, without normalisation."""

    def __init__(self, memory: MemoryScope, config: ConformerConfig) -> None:
        self._preemphasis = config.preemphasis
        self._mel_power = MelPower(memory, config.mel_bin_count, config.fft_size, periodic=False)

    def apply_preemphasis(self, pcm: Tensor) -> Tensor:
        """int16 [batch, 1 + samples] -> float [batch, samples]"""
        audio = pcm / FULL_SCALE
        return torch.sub(audio[:, 1:], audio[:, :-1], alpha=self._preemphasis)

    def compute_log_mel(self, audio: Tensor) -> Tensor:
        """[batch, samples] -> [batch, mel frames, bins]"""
        return self._mel_power(audio).add_(LOG_ZERO_GUARD).log_()


def compute_position_encodings(distances: Tensor, encoder_weights: Weights) -> Tensor:
    """Return sinusoids [distances, width], for the query's frame minus the key's."""
    width = len(encoder_weights["subsampling.linear.bias"])
    angle = distances[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
    encodings = torch.stack([angle.sin(), angle.cos()], 2).flatten(1)
    return encodings.to(encoder_weights.memory.device.torch_device)


@dataclass(frozen=True, kw_only=True)
class ConvParameters:
    """A convolution with one input channel per output channel."""

    weight: Tensor  # [kernel elements, channels]
    bias: Tensor  # [channels]


def load_conv(weights: Weights, name: str) -> ConvParameters:
    return ConvParameters(
        weight=weights.load_tensor(weights[f"{name}.weight"].flatten(1).T),
        bias=weights.load_tensor(weights.get_bias(name)),
    )


class Subsampling:
    """The weights of NeMo's `dw_striding`: three strided convolutions and a projection."""

    def __init__(self, weights: Weights, scales_input: bool) -> None:
        weights = weights.with_float_layers()  # a small part of the work
        self._stem = load_conv(weights, "conv_in")
        self._depthwise = [load_conv(weights, f"layers.{i}.depthwise_conv") for i in range(2)]
        self._pointwise = [weights.load_linear(f"layers.{i}.pointwise_conv") for i in range(2)]
        scale = len(weights["linear.bias"]) ** 0.5 if scales_input else 1.0
        # The checkpoint flattens [channels, bins], but channels come last here.
        weight = weights["linear.weight"].unflatten(1, (len(self._stem.bias), -1)).mT.flatten(1)
        self._projection = weights.create_linear(weight * scale, weights["linear.bias"] * scale)


class FeedForward:
    """A feed-forward module with the Conformer's half-step residual."""

    def __init__(self, block_weights: Weights, name: str) -> None:
        self._residual = block_weights.load_residual(f"norm_{name}", f"{name}.linear2", scale=0.5)
        self._up_projection = block_weights.load_linear(f"{name}.linear1")

    def forward_inplace(self, x: Tensor) -> None:
        hidden = self._up_projection(self._residual.apply_norm(x))
        self._residual.add_residual(x, F.silu(hidden, inplace=True))


@dataclass(frozen=True, kw_only=True)
class RelativePositions:
    """One layer's projected position encodings, computed at load time."""

    keys: Tensor  # [heads, head_dim, distances]
    bias: Tensor  # [heads, distances]


class RelativeAttention:
    """The weights of Transformer-XL self-attention."""

    def __init__(self, block_weights: Weights) -> None:
        weights = block_weights / "self_attn"
        names = ("q_proj", "k_proj", "v_proj")
        # `bias_u` is folded into the queries. The position term needs `bias_v` instead, so
        # `RelativePositions.bias` adds the difference.
        bias_u = weights["bias_u"].flatten()
        qkv_bias = torch.cat([weights.get_bias(name) for name in names])
        qkv_bias[: len(bias_u)] += bias_u
        qkv_weight = torch.cat([weights[f"{name}.weight"] for name in names])
        self._residual = block_weights.load_residual("norm_self_att", "self_attn.o_proj")
        self._qkv_projection = weights.create_linear(qkv_weight, qkv_bias)

    @staticmethod
    def load_positions(block_weights: Weights, encodings: Tensor) -> RelativePositions:
        """Project the output of `compute_position_encodings`."""
        weights = block_weights / "self_attn"
        bias_u, bias_v = weights["bias_u"], weights["bias_v"]
        keys = (weights["relative_k_proj.weight"] @ encodings.T).unflatten(0, bias_u.shape)
        bias = ((bias_v - bias_u)[:, None] @ keys).squeeze(1)
        return RelativePositions(keys=weights.load_tensor(keys), bias=weights.load_tensor(bias))


class TemporalModule(Protocol[StateT]):
    """Attention or convolution. `state` tells it which frames belong together."""

    def forward_inplace(self, x: Tensor, state: StateT, /) -> None: ...


class ConformerBlock(Generic[StateT]):
    def __init__(
        self,
        weights: Weights,
        attention: TemporalModule[StateT],
        convolution: TemporalModule[StateT],
    ) -> None:
        self._first_feed_forward = FeedForward(weights, "feed_forward1")
        self._attention = attention
        self._convolution = convolution
        self._second_feed_forward = FeedForward(weights, "feed_forward2")
        self._output_norm = weights.load_layer_norm("norm_out")

    def __call__(self, x: Tensor, state: StateT) -> Tensor:
        """Return the next hidden states. This overwrites `x`."""
        self._first_feed_forward.forward_inplace(x)
        self._attention.forward_inplace(x, state)
        self._convolution.forward_inplace(x, state)
        self._second_feed_forward.forward_inplace(x)
        return self._output_norm(x)
