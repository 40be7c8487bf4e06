"""Greedy decoding with continuous batching.

The host passes every position with every step, so a failed step can be retried.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from cuda_cache.arena import Pool
from cuda_cache.stage import make_buckets, make_int_spec
from models.autoregressive.kv_cache import PREFILL_BLOCK_TOKENS, expand_indices
from models.autoregressive.rows import Column, PositionRow, StageRow
from models.context import ModelContext
from models.layers.ops import sample_greedy

MAX_PREFILL_BLOCKS = 512
MAX_SAMPLING_ROWS = 256
TokenLogprob = list[float]  # a row of `sample_greedy`: the token id and its log probability


class TextModel(Protocol):
    """The forward pass of a family's text decoder."""

    kv_pool: Pool  # has the tensors of `make_kv_specs`

    def forward(self, tokens: Tensor, kv_offsets: Tensor, positions: Tensor) -> Tensor:
        """Write the keys and values of `tokens` [rows, n], and return [rows * n, hidden_size].

        `kv_offsets` [rows] locates each row's sequence, and `positions` [rows] its first token.
        """

    def compute_logits(self, hidden: Tensor, is_first_token: Tensor | None) -> Tensor:
        """Return [rows, vocabulary]. `is_first_token` [rows] marks the start of an output."""


@dataclass(frozen=True, kw_only=True)
class GenerationResult:
    tokens: list[int]  # without the EOS token
    logprobs: list[float]
    is_complete: bool  # False if it stopped at `max_new_tokens`


class _SampleRow(StageRow[Column]):
    kv_slot: Column
    is_first_token: Column


class _DecodeRow(StageRow[Column]):
    token: Column
    kv_offset: Column
    position: Column


class Prefiller:
    """Runs known tokens in parallel, and samples from their hidden states."""

    def __init__(self, model: TextModel, context: ModelContext) -> None:
        self._model = model
        prefill_stage = context.memory.add_stage(
            "prefill",
            self._run_prefill,
            [make_int_spec(PREFILL_BLOCK_TOKENS), PositionRow.make_spec()],
            make_buckets(MAX_PREFILL_BLOCKS, min_size=4, steps_per_doubling=4),
        )
        sample_stage = context.memory.add_stage(
            "sample",
            self._run_sample,
            [_SampleRow.make_spec()],
            make_buckets(MAX_SAMPLING_ROWS, min_size=8),
        )
        self._prefill_stage = context.add_async_stage(prefill_stage)
        self._sample_stage = context.add_async_stage(sample_stage)

    async def prefill(self, kv_offset: int, tokens: Sequence[int]) -> None:
        """Write the keys, values and last hidden state of `tokens`, starting at position 0."""
        padding = [0] * (-len(tokens) % PREFILL_BLOCK_TOKENS)
        rows = [
            PositionRow(kv_offset=kv_offset, position=position).pack()
            for position in range(0, len(tokens), PREFILL_BLOCK_TOKENS)
        ]
        await self._prefill_stage(rows, [np.array([*tokens, *padding], np.int64)])

    async def sample_tokens(self, kv_slots: Sequence[int]) -> list[TokenLogprob]:
        """Return the greedy token after each prefilled slot. The first one starts an output."""
        rows = [
            _SampleRow(kv_slot=slot, is_first_token=int(slot == kv_slots[0])).pack()
            for slot in kv_slots
        ]
        sampled: list[TokenLogprob] = []
        for start in range(0, len(rows), MAX_SAMPLING_ROWS):
            sampled += (await self._sample_stage(rows[start : start + MAX_SAMPLING_ROWS])).tolist()
        return sampled

    def _run_prefill(self, tokens: Tensor, rows: Tensor) -> None:
        columns = PositionRow(*rows.T.contiguous())
        hidden = self._model.forward(tokens, columns.kv_offset, columns.position)
        kv_slots = expand_indices(columns.kv_offset + columns.position, tokens.shape[1])
        self._model.kv_pool["hidden"][kv_slots] = hidden

    def _run_sample(self, rows: Tensor) -> Tensor:
        columns = _SampleRow(*rows.unbind(1))
        hidden = self._model.kv_pool["hidden"][columns.kv_slot]
        return sample_greedy(self._model.compute_logits(hidden, columns.is_first_token > 0))


class Decoder(Prefiller):
    """Generates tokens for up to `max_sequences` sequences per batch."""

    def __init__(
        self,
        model: TextModel,
        context: ModelContext,
        *,
        eos_token_ids: Collection[int],
        max_sequences: int,
    ) -> None:
        super().__init__(model, context)
        self._eos_token_ids = frozenset(eos_token_ids)
        self._steps_per_launch = context.profile.decode_steps_per_launch
        buckets = {
            *make_buckets(max_sequences),
            *make_buckets(max_sequences, min_size=16, steps_per_doubling=4),
        }
        # Decoding's small kernels leave most of a GPU idle, and a multi-step launch would delay
        # the other stages, so it overlaps them on a side stream.
        decode_stage = context.memory.add_stage(
            "decode",
            self._run_decode,
            [_DecodeRow.make_spec()],
            sorted(buckets),
            use_side_stream=True,
        )
        self._decode_stage = context.add_async_stage(decode_stage, is_iterative=True)

    async def generate(
        self,
        kv_offset: int,
        prompt_tokens: Sequence[int],
        *,
        max_new_tokens: int,
        draft: Sequence[int] = (),
    ) -> GenerationResult:
        """Continue `prompt_tokens` in the slots from `kv_offset`.

        The correct prefix of `draft` needs no decode steps. A draft never changes the result.
        """
        tokens: list[int] = []
        logprobs: list[float] = []
        sampled = await self._verify_draft(kv_offset, prompt_tokens, draft[:max_new_tokens])
        while True:
            for sampled_id, logprob in sampled:
                token = int(sampled_id)
                is_eos = token in self._eos_token_ids
                if is_eos or len(tokens) == max_new_tokens:
                    return GenerationResult(tokens=tokens, logprobs=logprobs, is_complete=is_eos)
                tokens.append(token)
                logprobs.append(logprob)
            position = len(prompt_tokens) + len(tokens) - 1
            row = _DecodeRow(token=tokens[-1], kv_offset=kv_offset, position=position)
            sampled = (await self._decode_stage([row.pack()]))[0].tolist()

    async def _verify_draft(
        self, kv_offset: int, prompt_tokens: Sequence[int], draft: Sequence[int]
    ) -> list[TokenLogprob]:
        """Return the prefix of `draft` that greedy decoding accepts, and the token after it."""
        await self.prefill(kv_offset, [*prompt_tokens, *draft])
        prompt_end = kv_offset + len(prompt_tokens)
        sampled = await self.sample_tokens(range(prompt_end - 1, prompt_end + len(draft)))
        for index, ((token, _), draft_token) in enumerate(zip(sampled, draft)):
            if token != draft_token:
                return sampled[: index + 1]
        return sampled

    def _run_decode(self, rows: Tensor) -> Tensor:
        """Return [rows, steps, 2], with a `TokenLogprob` for each step."""
        columns = _DecodeRow(*rows.T.contiguous())
        tokens, outputs = columns.token, []
        for step in range(self._steps_per_launch):
            positions = columns.position + step
            hidden = self._model.forward(tokens[:, None], columns.kv_offset, positions)
            outputs.append(sample_greedy(self._model.compute_logits(hidden, None)))
            tokens = outputs[-1][:, 0].long()
        return torch.stack(outputs, 1)
