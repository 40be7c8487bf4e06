"""Greedy decoding for a token-and-duration transducer (TDT).

It is RNN-T decoding in which the joint network also predicts how many frames to advance.
"""

import numpy as np
import torch
from torch import Tensor

from models.conformer.config import ConformerConfig
from models.conformer.heads.head import DecodeBudget
from models.conformer.heads.layout import EmissionColumn, StateRow
from models.conformer.heads.transducer import TransducerHead
from models.layers.weights import Weights


class TdtHead(TransducerHead):
    def __init__(self, weights: Weights, config: ConformerConfig, keyword_weight: float) -> None:
        super().__init__(weights, config, keyword_weight)
        outputs = slice(-len(config.durations), None)
        self._duration_layer = weights.with_float_layers().create_float32_output_layer(
            weights["joint.head.weight"][outputs], weights["joint.head.bias"][outputs]
        )
        self._durations = weights.load_tensor(torch.tensor(config.durations), torch.int32)

    def _get_window_frames(self, budget: DecodeBudget) -> int:
        return 1  # a blank's duration already skips frames

    def _decode_token(self, joint: Tensor, decode_state: Tensor, keywords: Tensor) -> Tensor:
        cursor, end = decode_state[StateRow.CURSOR], decode_state[StateRow.END]
        frame = cursor.clone()
        duration = self._durations[self._duration_layer(joint[:, 0]).argmax(1)]
        # This advances one frame after a blank or at the symbol limit, whatever the duration is.
        emission = super()._decode_token(joint, decode_state, keywords)
        cursor.clamp_(min=(frame + duration).minimum(end))
        decode_state[StateRow.RUN_STATE] *= cursor == frame
        emission[:, EmissionColumn.FRAME] = frame  # also for a blank, for `_get_end_frames`
        return emission

    def _get_end_frames(self, start_frames: np.ndarray, cursor: int) -> np.ndarray:
        """A token lasts until the frame of the next iteration, and for at least one frame."""
        return np.maximum(start_frames + 1, [*start_frames[1:], cursor])
