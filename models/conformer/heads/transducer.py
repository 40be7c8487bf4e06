"""Greedy RNN-T decoding with a fixed number of iterations per step.

In one iteration, each stream scores a window of frames against its predictor output, skips the
blanks, and emits the first token. The cost is thus per token rather than per frame, and there is
no host synchronisation. A stream that exhausts the iterations continues in the next step.
"""

import torch
from torch import Tensor

from cuda_cache.arena import ROWS, Pool, TensorSpec
from models.conformer.config import ConformerConfig
from models.conformer.heads import ops
from models.conformer.heads.head import DecodeBudget, DecodeOutput, Head
from models.conformer.heads.layout import EmissionColumn, StateRow
from models.layers.weights import Weights


class Predictor:
    """The LSTM prediction network.

    Its state is [2 * layers, batch, width]: the hidden state and then the cell state of each layer.
    """

    def __init__(self, weights: Weights, config: ConformerConfig) -> None:
        self._embedding = weights.load_tensor("embedding.weight")
        self._layers = [
            (weights / "lstm").load_lstm_cell(f"_l{index}")
            for index in range(config.predictor_layer_count)
        ]
        self._projection = weights.load_linear("decoder_projector")
        zeros = self._embedding.new_zeros(2 * len(self._layers), 1, self._embedding.shape[1])
        start_token = torch.tensor([config.blank_id], device=zeros.device)
        self.initial_state = self.advance_state(zeros, start_token)

    def advance_state(self, state: Tensor, token: Tensor) -> Tensor:
        """Return the state after `token` [batch]."""
        x, next_state = self._embedding[token], []
        for index, layer in enumerate(self._layers):
            x, cell = layer(x, hidden=state[2 * index], cell=state[2 * index + 1])
            next_state += [x, cell]
        return torch.stack(next_state)

    def project_output(self, state: Tensor) -> Tensor:
        """Project the last layer's hidden state to [batch, joint width]."""
        return self._projection(state[-2])


class TransducerHead(Head):
    def __init__(self, weights: Weights, config: ConformerConfig, keyword_weight: float) -> None:
        self._max_symbols_per_frame = config.max_symbols_per_frame
        self._predictor = Predictor(weights / "decoder", config)
        self._encoder_projection = weights.load_linear("encoder_projector")
        tokens = slice(len(weights["joint.head.bias"]) - len(config.durations))
        # The joint's logits reach -1,000, where bfloat16 has steps of 4.
        self._output_layer = weights.create_float32_output_layer(
            weights["joint.head.weight"][tokens], weights["joint.head.bias"][tokens]
        )
        super().__init__(
            weights,
            blank_id=config.blank_id,
            keyword_weight=keyword_weight,
            frame_width=self._encoder_projection.out_features,
        )

    def get_pool_specs(self, frame_count: int) -> dict[str, TensorSpec]:
        state_count, _, width = self._predictor.initial_state.shape
        state_spec = TensorSpec((state_count, ROWS, width), self._dtype)
        return super().get_pool_specs(frame_count) | {"predictor_state": state_spec}

    def project_frames(self, encoded: Tensor, prompt_id: Tensor) -> Tensor:
        return self._encoder_projection(super().project_frames(encoded, prompt_id))

    def _decode(
        self,
        decode_state: Tensor,
        slot: Tensor,
        is_resumed: Tensor,
        pool: Pool,
        budget: DecodeBudget,
    ) -> DecodeOutput:
        predictor, frames = self._predictor, pool["frames"]
        # These are views, which `decode_rnnt_token` updates.
        cursor, end = decode_state[StateRow.CURSOR], decode_state[StateRow.END]
        last_token = decode_state[StateRow.LAST_TOKEN]
        state = pool["predictor_state"][:, slot].where(is_resumed[:, None], predictor.initial_state)
        window_offsets = torch.arange(self._get_window_frames(budget), device=slot.device)
        emissions = []
        for _ in range(budget.iteration_count):
            frame_indices = (cursor[:, None] + window_offsets).clamp_(max=frames.shape[1] - 1)
            joint = frames[slot[:, None], frame_indices]
            joint.add_(predictor.project_output(state)[:, None]).relu_()
            emission = self._decode_token(joint, decode_state, pool["keywords"])
            emissions.append(emission)
            # A stream that emitted nothing keeps its state, so its `last_token` may be `NO_TOKEN`.
            has_token = emission[:, EmissionColumn.TOKEN, None] >= 0
            state = predictor.advance_state(state, last_token).where(has_token, state)
            if slot.is_cpu and (cursor >= end).all():  # on a GPU, this would synchronise
                break
        return DecodeOutput(emissions=emissions, pool_updates={"predictor_state": state})

    def _get_window_frames(self, budget: DecodeBudget) -> int:
        return budget.window_frames

    def _decode_token(self, joint: Tensor, decode_state: Tensor, keywords: Tensor) -> Tensor:
        """Run one iteration on `joint` [batch, window_frames, width], and return its emissions."""
        return ops.decode_rnnt_token(
            self._output_layer(joint),
            decode_state,
            keywords,
            max_boost=self._max_boost,
            blank_id=self.blank_id,
            max_symbols_per_frame=self._max_symbols_per_frame,
        )
