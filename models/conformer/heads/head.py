"""The base class of the decoding heads: the language prompt, and the state kept between steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cuda_cache.arena import ROWS, Pool, TensorSpec
from models.conformer.config import PROMPT_TENSOR_NAME
from models.conformer.heads.layout import (
    INPUT_ROWS,
    MAX_KEYWORD_ENTRIES,
    NO_TOKEN,
    PERSISTENT_ROWS,
    DecodeColumn,
    EmissionColumn,
    StateRow,
)
from models.layers.weights import Weights

MAX_KEYWORD_BOOST = 14.0  # the most that is added to a logit, at a `keyword_weight` of 1

# These are created for every stream in every step, so they are plain tuples.
EmittedToken = tuple[int, int, float]  # in the order of `EmissionColumn`
StreamResult = tuple[int, Sequence[EmittedToken]]  # the new cursor, and the step's tokens


@dataclass(frozen=True, kw_only=True)
class DecodeBudget:
    """The fixed amount of RNN-T decoding in one step."""

    window_frames: int  # the frames that one iteration scores
    iteration_count: int  # an iteration emits at most one token per stream


@dataclass(frozen=True, kw_only=True)
class DecodeOutput:
    emissions: list[Tensor]  # each [batch, a multiple of len(EmissionColumn)], in time order
    # New values for the head's own pool tensors, whose axis 1 is the batch.
    pool_updates: dict[str, Tensor] = field(default_factory=dict)


class TokenSpan(NamedTuple):
    token: int
    logprob: float
    start_frame: int
    end_frame: int  # exclusive


class PromptProjector:
    """An MLP over each encoder frame, concatenated with a one-hot language prompt."""

    def __init__(self, weights: Weights) -> None:
        self._output_layer = weights.load_linear("linear_2")
        weight, width = weights["linear_1.weight"], self._output_layer.out_features
        self._input_layer = weights.create_linear(weight[:, :width])
        # The one-hot input selects one column of the weight, which acts as a bias.
        self._prompt_biases = weights.load_tensor(weight[:, width:].T + weights["linear_1.bias"])

    def __call__(self, encoded: Tensor, prompt_id: Tensor) -> Tensor:
        hidden = self._input_layer(encoded) + self._prompt_biases[prompt_id, None]
        return self._output_layer(hidden.relu_())


class Head(ABC):
    """Greedily decodes the frames that are stored in each stream's slot of a pool."""

    def __init__(
        self, weights: Weights, *, blank_id: int, keyword_weight: float, frame_width: int
    ) -> None:
        self.blank_id = blank_id
        self._max_boost = MAX_KEYWORD_BOOST * keyword_weight
        self._frame_width = frame_width
        self._dtype = weights.dtype
        initial_state = torch.zeros(len(StateRow), 1, dtype=torch.int32)
        initial_state[StateRow.LAST_TOKEN] = NO_TOKEN
        self._initial_state = weights.load_tensor(initial_state[PERSISTENT_ROWS], torch.int32)
        self._prompt_projector: PromptProjector | None = None
        if PROMPT_TENSOR_NAME in weights:
            self._prompt_projector = PromptProjector(weights / "prompt_projector")

    def get_pool_specs(self, frame_count: int) -> dict[str, TensorSpec]:
        """Return the pool tensors for decoding up to `frame_count` frames per stream."""
        return {
            "frames": TensorSpec((ROWS, frame_count, self._frame_width), self._dtype),
            "keywords": TensorSpec((ROWS, MAX_KEYWORD_ENTRIES), torch.int32),
            "decode_state": TensorSpec((len(self._initial_state), ROWS), torch.int32),
        }

    def project_frames(self, encoded: Tensor, prompt_id: Tensor) -> Tensor:
        """Convert `encoded` [batch, frames, width] to the values to store in `pool["frames"]`.

        `prompt_id` is [batch]. A model without language prompts ignores it.
        """
        if self._prompt_projector is None:
            return encoded
        return self._prompt_projector(encoded, prompt_id)

    def __call__(self, streams: Tensor, pool: Pool, budget: DecodeBudget) -> Tensor:
        """Decode one step for `streams`, an int32 tensor [batch, len(DecodeColumn)].

        Each output row is a stream's new cursor and then its emissions: see `unbatch_output`.
        """
        slot = streams[:, DecodeColumn.SLOT].long()
        is_resumed = streams[:, DecodeColumn.POSITION] > 0
        persistent_state = pool["decode_state"][:, slot].where(is_resumed, self._initial_state)
        decode_state = torch.cat([streams.T[INPUT_ROWS], persistent_state]).contiguous()
        decoded = self._decode(decode_state, slot, is_resumed, pool, budget)
        output = torch.cat([decode_state[StateRow.CURSOR, :, None], *decoded.emissions], 1)
        # The pool is updated last, so that a failed step can be retried.
        for name, value in decoded.pool_updates.items():
            pool[name].index_copy_(1, slot, value)
        pool["decode_state"].index_copy_(1, slot, decode_state[PERSISTENT_ROWS])
        return output

    def read_token_spans(self, output_row: np.ndarray) -> tuple[int, list[TokenSpan]]:
        """Return the new cursor and the tokens in one downloaded row of the output."""
        cursor, emissions = int(output_row[0]), output_row[1:].reshape(-1, len(EmissionColumn))
        start_frames = emissions[:, EmissionColumn.FRAME].astype(int)
        spans = map(
            TokenSpan,
            emissions[:, EmissionColumn.TOKEN].astype(int).tolist(),
            emissions[:, EmissionColumn.LOGPROB].tolist(),
            start_frames.tolist(),
            self._get_end_frames(start_frames, cursor).tolist(),
        )
        return cursor, [span for span in spans if span.token != NO_TOKEN]

    def _get_end_frames(self, start_frames: np.ndarray, cursor: int) -> np.ndarray:
        return start_frames + 1

    @abstractmethod
    def _decode(
        self,
        decode_state: Tensor,
        slot: Tensor,
        is_resumed: Tensor,
        pool: Pool,
        budget: DecodeBudget,
    ) -> DecodeOutput:
        """Advance `decode_state` in place, without writing to `pool`.

        `slot` is int64 [batch]. `is_resumed` [batch] is false in a stream's first step.
        """


def unbatch_output(output: np.ndarray) -> Iterable[StreamResult]:
    """Split the downloaded output of a `Head` into one result per stream."""
    cursors = output[:, 0].astype(int).tolist()
    emissions = output[:, 1:].reshape(len(output), -1, len(EmissionColumn))
    rows, indices = (emissions[:, :, EmissionColumn.TOKEN] != NO_TOKEN).nonzero()
    emitted = emissions[rows, indices]
    tokens = zip(
        emitted[:, EmissionColumn.TOKEN].astype(int).tolist(),
        emitted[:, EmissionColumn.FRAME].astype(int).tolist(),
        emitted[:, EmissionColumn.LOGPROB].tolist(),
    )
    # Most live streams emit nothing in a step, and share the empty tuple.
    tokens_by_row: list[tuple[EmittedToken, ...]] = [()] * len(output)
    for row, token in zip(rows.tolist(), tokens):
        tokens_by_row[row] += (token,)
    return zip(cursors, tokens_by_row)
