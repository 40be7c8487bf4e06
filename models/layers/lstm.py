"""An LSTM cell. Like `Linear`, it hides its weights' format."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from models.layers.linear import Linear


class LstmCell(Protocol):
    def __call__(self, x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next `hidden` and `cell` [batch, width], for `x` of [batch, in_features]."""


@dataclass(frozen=True, kw_only=True)
class FloatLstmCell:
    parameters: list[Tensor]  # weight_ih, weight_hh, bias_ih, bias_hh

    def __call__(self, x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        return torch.lstm_cell(x, (hidden, cell), *self.parameters)


@dataclass(frozen=True, kw_only=True)
class Int8LstmCell:
    gate_projection: Linear  # from `cat([x, hidden])` to the input, forget, cell and output gates

    def __call__(self, x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        gates = self.gate_projection(torch.cat([x, hidden], dim=1))
        input_gate, forget_gate, _, output_gate = gates.sigmoid().chunk(4, dim=1)
        candidate = gates.chunk(4, dim=1)[2].tanh()
        cell = (forget_gate * cell).addcmul_(input_gate, candidate)
        return cell.tanh().mul_(output_gate), cell
