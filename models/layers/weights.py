"""Builds layers from a checkpoint's tensors, and charges them to the model's memory scope."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cuda_cache.memory import MemoryScope
from models.config import Precision
from models.layers.linear import Float32OutputLinear, Int8Linear, Linear
from models.layers.lstm import FloatLstmCell, Int8LstmCell, LstmCell
from models.layers.norm import LayerNorm, RmsNorm
from models.layers.precision import select_float_dtype, should_use_int8
from models.layers.residual import PreNormResidual
from models.loading.checkpoint import CheckpointError

OUTPUT_ALIGNMENT = 16  # tensor cores are fastest when `out_features` is a multiple of this


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix of a state dict. `weights / "name"` extends the prefix."""

    tensors: Mapping[str, Tensor]
    memory: MemoryScope
    precision: torch.dtype | None = None  # overrides the device's float dtype
    prefix: str = ""
    is_int8: bool = False  # whether linear layers and LSTM cells are quantized

    @classmethod
    def create(
        cls,
        tensors: Mapping[str, Tensor],
        memory: MemoryScope,
        precision: Precision,
        *,
        is_int8_validated: bool = False,
        prefers_float16: bool = False,
    ) -> "Weights":
        """Select the formats for the `precision` setting, or raise PrecisionError.

        `is_int8_validated` lets `auto` select int8: this checkpoint was measured to lose at most
        0.3 points of WER to it. `prefers_float16` replaces bfloat16 on a GPU.
        """
        is_int8 = should_use_int8(memory.device, precision, is_int8_validated)
        dtype = select_float_dtype(memory.device, precision, prefers_float16)
        return cls(tensors, memory, dtype, is_int8=is_int8)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of activations and state, which can differ from the device's default."""
        return self.precision or self.memory.device.dtype

    def with_float_layers(self) -> "Weights":
        """Return a view that never quantizes, for small or sensitive layers."""
        return replace(self, is_int8=False)

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def __getitem__(self, name: str) -> Tensor:
        """Return a tensor in fp32, for deriving other weights. It is not charged to the scope."""
        if name not in self:
            raise CheckpointError(f"the checkpoint has no tensor {self.prefix}{name}")
        return self.tensors[self.prefix + name].to(self.memory.device.torch_device, torch.float32)

    def get_bias(self, name: str) -> Tensor:
        """Return the bias of the layer `name` in fp32, or zeros if it has none."""
        layer = self / name
        return layer["bias"] if "bias" in layer else layer["weight"].new_zeros(len(layer["weight"]))

    def load_tensor(self, tensor: Tensor | str, dtype: torch.dtype | None = None) -> Tensor:
        """Store a tensor, or the checkpoint's tensor of that name, on the device."""
        tensor = self[tensor] if isinstance(tensor, str) else tensor
        return self.memory.load_weight(tensor, dtype or self.dtype)

    def create_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Create a layer from a derived `weight` of [out_features, in_features]."""
        bias = None if bias is None else self.load_tensor(bias)
        if not self.is_int8:
            return Linear(self.load_tensor(weight), bias)
        self.memory.charge_weight(weight.numel(), torch.int8)
        self.memory.charge_weight(len(weight), torch.float32)  # the scales
        return Int8Linear(weight.float(), bias)

    def create_output_layer(self, weight: Tensor, bias: Tensor) -> Linear:
        """Create a vocabulary projection, padded to `OUTPUT_ALIGNMENT` with logits of -inf."""
        return self.create_linear(*_pad_outputs(weight, bias))

    def create_float32_output_layer(self, weight: Tensor, bias: Tensor) -> Linear:
        """Like `create_output_layer`, for logits that are too large to round to 16 bits."""
        if self.dtype == torch.float32:
            return self.create_output_layer(weight, bias)
        dtype = self.dtype if self.memory.device.torch_device.type == "cuda" else torch.float32
        weight, bias = (self.load_tensor(tensor, dtype) for tensor in _pad_outputs(weight, bias))
        return Float32OutputLinear(weight, bias)

    def load_linear(self, *names: str) -> Linear:
        """Load linear layers or 1x1 convolutions as one layer, with their outputs concatenated."""
        parts = [self[f"{name}.weight"].flatten(1) for name in names]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        if not any(f"{name}.bias" in self for name in names):
            return self.create_linear(weight)
        return self.create_linear(weight, torch.cat([self.get_bias(name) for name in names]))

    def load_lstm_cell(self, suffix: str = "") -> LstmCell:
        """Load an `nn.LSTMCell`, or the layer of an `nn.LSTM` with a `suffix` such as `_l0`."""
        names = [name + suffix for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        if not self.is_int8:
            return FloatLstmCell(parameters=[self.load_tensor(name) for name in names])
        input_weight, hidden_weight, input_bias, hidden_bias = (self[name] for name in names)
        weight = torch.cat([input_weight, hidden_weight], dim=1)
        return Int8LstmCell(gate_projection=self.create_linear(weight, input_bias + hidden_bias))

    def load_layer_norm(self, name: str) -> LayerNorm:
        return LayerNorm(
            scale=self.load_tensor(f"{name}.weight"), shift=self.load_tensor(f"{name}.bias")
        )

    def load_rms_norm(self, name: str, epsilon: float) -> RmsNorm:
        return RmsNorm(scale=self.load_tensor(f"{name}.weight"), epsilon=epsilon)

    def load_residual(
        self, norm_name: str, projection_name: str, scale: float = 1.0
    ) -> PreNormResidual:
        """Load a residual connection whose branch is multiplied by `scale`."""
        projection = self / projection_name
        return PreNormResidual(
            norm=self.load_layer_norm(norm_name),
            projection=self.create_linear(projection["weight"].flatten(1) * scale),
            bias=self.load_tensor(projection["bias"] * scale) if "bias" in projection else None,
        )

    def tie_embedding(self, embedding: Tensor, output_layer: Linear) -> Tensor:
        """Load `embedding`, which equals the weight of `output_layer`, sharing it if possible."""
        shared = output_layer.get_embedding_view()
        return self.load_tensor(embedding) if shared is None else shared


def _pad_outputs(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    padding = -len(weight) % OUTPUT_ALIGNMENT
    return F.pad(weight, (0, 0, 0, padding)), F.pad(bias, (0, padding), value=-torch.inf)
