"""Greedy token selection with keyword boosting in PyTorch. `kernels` has the Triton equivalents.

`layout` describes `decode_state`, `keywords` and the emissions that these functions return.

A token is boosted if it is an edge of the stream's keyword state, or of a fallback of that state.
Its logit increases by `max_boost` * level / `MAX_BOOST_LEVEL`. Emitting it advances the state.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.conformer.heads.layout import (
    LEVEL_SHIFT,
    MAX_BOOST_LEVEL,
    NO_TOKEN,
    ROOT_STATE,
    STATE_ALIGNMENT,
    STATE_BITS,
    STATE_MASK,
    TOKEN_MASK,
    EmissionColumn,
    StateRow,
)
from models.layers.kernel_dispatch import dispatch_to_kernel

# The fraction of a boost that counts against the blank, from `MIN_BLANK_BOOST_LEVEL` up. Keywords
# indicate which word is likely, not that a word was spoken, so a short match must not insert a
# token. A long match does, or a boosted token that loses to the blank would truncate the word.
BLANK_BOOST_FRACTION = 0.2
MIN_BLANK_BOOST_LEVEL = 6


def _gather_edges(decode_state: Tensor, keywords: Tensor) -> Tensor | None:
    """Return the edges [batch, count] of each stream's state and its fallbacks.

    The padding is 0, an unboosted edge to the root. The result is None if no stream has keywords.
    """
    slot, state = decode_state[StateRow.SLOT, :, None], decode_state[StateRow.KEYWORD_STATE]
    is_active = decode_state[StateRow.HAS_KEYWORDS] != 0
    edges = []
    while is_active.any():
        header_index = state[:, None] * STATE_ALIGNMENT
        header = keywords[slot, header_index].where(is_active[:, None], 0)
        edge_count = header >> STATE_BITS
        offsets = torch.arange(int(edge_count.max())).to(slot)
        is_edge = offsets < edge_count
        edges.append(keywords[slot, (header_index + 1 + offsets) * is_edge].where(is_edge, 0))
        is_active &= state != ROOT_STATE
        state = header[:, 0] & STATE_MASK
    return torch.cat(edges, 1) if edges else None


def _compute_boost_levels(edges: Tensor | None, logits: Tensor) -> Tensor:
    """Return the boost level of each possible next token, as [batch, vocab_size]."""
    levels = logits.new_zeros(len(logits), logits.shape[-1], dtype=torch.int32)
    if edges is None:
        return levels
    tokens = (edges >> STATE_BITS) & TOKEN_MASK
    edge_levels = (edges >> LEVEL_SHIFT) & MAX_BOOST_LEVEL
    return levels.scatter_reduce_(1, tokens.long(), edge_levels, "amax")


def _advance_keyword_state(decode_state: Tensor, edges: Tensor | None, token: Tensor) -> None:
    """Move to the longest match that `token` [batch] extends, or else to the root."""
    if edges is None:
        return
    state = decode_state[StateRow.KEYWORD_STATE]
    is_match = (edges >> STATE_BITS) & TOKEN_MASK == token[:, None]
    next_state = (edges & STATE_MASK).where(is_match, ROOT_STATE).amax(1)
    is_updated = (token != NO_TOKEN) & (decode_state[StateRow.HAS_KEYWORDS] != 0)
    state[:] = next_state.where(is_updated, state)


def _select_boosted_token(
    logits: Tensor, boost_levels: Tensor, max_boost: float, blank_id: int
) -> Tensor:
    """Return the boosted argmax of `logits` [..., vocab_size], or the blank if it scores higher."""
    boost_per_level, boost_levels = max_boost / MAX_BOOST_LEVEL, boost_levels.expand_as(logits)
    boosted = logits + boost_per_level * boost_levels
    boosted[..., blank_id] = -torch.inf
    best_token = boosted.argmax(-1, True)
    best_level = boost_levels.gather(-1, best_token)
    blank_level = best_level.where(best_level >= MIN_BLANK_BOOST_LEVEL, 0)
    score = logits.gather(-1, best_token) + BLANK_BOOST_FRACTION * boost_per_level * blank_level
    return best_token.squeeze(-1).where(score.squeeze(-1) >= logits[..., blank_id], blank_id)


def _emit_token(decode_state: Tensor, token: Tensor, frame: Tensor, logits: Tensor) -> Tensor:
    """Store `token` [batch] as the last token, and return its emission [batch, 3]."""
    has_token, last_token = token != NO_TOKEN, decode_state[StateRow.LAST_TOKEN]
    last_token[:] = token.where(has_token, last_token)
    logprob = F.log_softmax(logits, 1, dtype=torch.float32).gather(1, token.clamp(min=0)[:, None])
    emission = logprob.new_empty(len(token), len(EmissionColumn))
    emission[:, EmissionColumn.TOKEN] = token
    emission[:, EmissionColumn.FRAME] = frame
    emission[:, EmissionColumn.LOGPROB] = logprob.squeeze(1).where(has_token, 0.0)
    return emission


def make_empty_emissions(logits: Tensor) -> Tensor:
    """Return emissions [batch, frames, 3] of `NO_TOKEN` for `logits` [batch, frames, vocab]."""
    emissions = logits.new_zeros(*logits.shape[:2], len(EmissionColumn), dtype=torch.float32)
    emissions[:, :, EmissionColumn.TOKEN] = NO_TOKEN
    return emissions


@dispatch_to_kernel
def decode_rnnt_token(
    logits: Tensor,
    decode_state: Tensor,
    keywords: Tensor,
    max_boost: float,
    blank_id: int,
    max_symbols_per_frame: int,
) -> Tensor:
    """Skip blank frames, emit the first token, and advance `decode_state`.

    `logits` [batch, window_frames, vocab_size] starts at each cursor. Returns emissions [batch, 3].
    """
    cursor, end = decode_state[StateRow.CURSOR], decode_state[StateRow.END]
    symbol_count = decode_state[StateRow.RUN_STATE]
    batch_size, window_frames, _ = logits.shape
    edges = _gather_edges(decode_state, keywords)
    boost_levels = _compute_boost_levels(edges, logits)
    best_tokens = _select_boosted_token(logits, boost_levels[:, None], max_boost, blank_id)
    frames = cursor[:, None] + torch.arange(window_frames).to(cursor)
    has_token, blank_count = ((best_tokens != blank_id) & (frames < end[:, None])).max(1)
    frame = (cursor + blank_count).where(has_token, (cursor + window_frames).minimum(end))
    symbol_count[:] = (symbol_count.where(frame == cursor, 0) + has_token) % max_symbols_per_frame
    cursor[:] = frame + (has_token & (symbol_count == 0))  # at the limit, go to the next frame
    selected = (torch.arange(batch_size), blank_count)
    token = best_tokens[selected].where(has_token, NO_TOKEN)
    _advance_keyword_state(decode_state, edges, token)
    return _emit_token(decode_state, token, frame, logits[selected])


@dispatch_to_kernel
def decode_ctc_frames(
    logits: Tensor, decode_state: Tensor, keywords: Tensor, max_boost: float, blank_id: int
) -> Tensor:
    """Emit each frame's label unless it is blank or a repeat, and advance `decode_state`.

    `logits` is [batch, frames, vocab_size]. Returns emissions [batch, frames, 3].
    """
    end, run_state = decode_state[StateRow.END], decode_state[StateRow.RUN_STATE]
    last_token = decode_state[StateRow.LAST_TOKEN]
    rows, emissions = torch.arange(len(logits)), make_empty_emissions(logits)
    for frame in range(int(end.max())):
        edges = _gather_edges(decode_state, keywords)
        boost_levels = _compute_boost_levels(edges, logits)
        # A label keeps its boost while it repeats, or the label it displaced would follow it.
        repeated = (rows, last_token.clamp(min=0))
        boost_levels[repeated] = boost_levels[repeated].maximum(run_state - 1)
        label = _select_boosted_token(logits[:, frame], boost_levels, max_boost, blank_id)
        has_frame, is_token = frame < end, label != blank_id
        is_new = has_frame & is_token & ((run_state == 0) | (label != last_token))
        run_state[:] = (
            (1 + boost_levels[rows, label]).where(is_token, 0).where(has_frame, run_state)
        )
        token, token_frame = label.where(is_new, NO_TOKEN), torch.where(has_frame, frame, 0)
        _advance_keyword_state(decode_state, edges, token)
        emissions[:, frame] = _emit_token(decode_state, token, token_frame, logits[:, frame])
    decode_state[StateRow.CURSOR] = end
    return emissions
