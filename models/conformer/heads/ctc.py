"""Greedy CTC decoding. There is no predictor, so one step decodes every frame."""

from torch import Tensor

from cuda_cache.arena import Pool
from models.conformer.config import ConformerConfig
from models.conformer.heads import ops
from models.conformer.heads.head import DecodeBudget, DecodeOutput, Head
from models.layers.weights import Weights


class CtcHead(Head):
    def __init__(self, weights: Weights, config: ConformerConfig, keyword_weight: float) -> None:
        self._output_layer = weights.create_output_layer(
            weights["ctc_head.weight"].flatten(1), weights["ctc_head.bias"]
        )
        super().__init__(
            weights,
            blank_id=config.blank_id,
            keyword_weight=keyword_weight,
            frame_width=self._output_layer.in_features,
        )

    def _decode(
        self,
        decode_state: Tensor,
        slot: Tensor,
        is_resumed: Tensor,
        pool: Pool,
        budget: DecodeBudget,
    ) -> DecodeOutput:
        logits = self._output_layer(pool["frames"][slot])
        emissions = ops.decode_ctc_frames(
            logits, decode_state, pool["keywords"], self._max_boost, self.blank_id
        )
        return DecodeOutput(emissions=[emissions.flatten(1)])
