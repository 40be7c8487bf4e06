# mypy: disable-error-code="no-untyped-def"
"""Triton implementations of `ops`, which documents them. Each program decodes one stream."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.conformer.heads import layout, ops
from models.conformer.heads.layout import EmissionColumn, StateRow

# A kernel can read a global only if it is a `tl.constexpr`.
EDGE_BLOCK = tl.constexpr(256)
NO_STATE = tl.constexpr(-1)
ROOT_STATE = tl.constexpr(layout.ROOT_STATE)
STATE_ALIGNMENT = tl.constexpr(layout.STATE_ALIGNMENT)
STATE_BITS = tl.constexpr(layout.STATE_BITS)
STATE_MASK = tl.constexpr(layout.STATE_MASK)
TOKEN_MASK = tl.constexpr(layout.TOKEN_MASK)
LEVEL_SHIFT = tl.constexpr(layout.LEVEL_SHIFT)
MAX_BOOST_LEVEL = tl.constexpr(layout.MAX_BOOST_LEVEL)
BLANK_BOOST_FRACTION = tl.constexpr(ops.BLANK_BOOST_FRACTION)
MIN_BLANK_BOOST_LEVEL = tl.constexpr(ops.MIN_BLANK_BOOST_LEVEL)
NO_TOKEN = tl.constexpr(layout.NO_TOKEN)

SLOT = tl.constexpr(StateRow.SLOT.value)
CURSOR = tl.constexpr(StateRow.CURSOR.value)
END = tl.constexpr(StateRow.END.value)
HAS_KEYWORDS = tl.constexpr(StateRow.HAS_KEYWORDS.value)
RUN_STATE = tl.constexpr(StateRow.RUN_STATE.value)
LAST_TOKEN = tl.constexpr(StateRow.LAST_TOKEN.value)
KEYWORD_STATE = tl.constexpr(StateRow.KEYWORD_STATE.value)

EMISSION_SIZE = tl.constexpr(len(EmissionColumn))
EMISSION_TOKEN = tl.constexpr(EmissionColumn.TOKEN.value)
EMISSION_FRAME = tl.constexpr(EmissionColumn.FRAME.value)
EMISSION_LOGPROB = tl.constexpr(EmissionColumn.LOGPROB.value)


@triton.jit
def _load_logits(logits, VOCAB_SIZE: tl.constexpr, VOCAB_BLOCK: tl.constexpr):
    token = tl.arange(0, VOCAB_BLOCK)
    return tl.load(logits + token, token < VOCAB_SIZE, -float("inf")).to(tl.float32)


@triton.jit
def _load_header(keywords, keyword_state):
    """Return a state's edge count, and its fallback, which is `NO_STATE` for the root."""
    header = tl.load(keywords + keyword_state * STATE_ALIGNMENT)
    fallback = tl.where(keyword_state == ROOT_STATE, NO_STATE, header & STATE_MASK)
    return header >> STATE_BITS, fallback


@triton.jit
def _load_edges(keywords, keyword_state, start, edge_count):
    """Return one block of a state's edges. The padding is 0, an unboosted edge to the root."""
    index = start + tl.arange(0, EDGE_BLOCK)
    return tl.load(keywords + keyword_state * STATE_ALIGNMENT + 1 + index, index < edge_count, 0)


@triton.jit
def _advance_keyword_state(keywords, keyword_state, token):
    next_state = tl.zeros_like(keyword_state) + ROOT_STATE
    while keyword_state >= 0:
        edge_count, fallback = _load_header(keywords, keyword_state)
        for start in range(0, edge_count, EDGE_BLOCK):
            edges = _load_edges(keywords, keyword_state, start, edge_count)
            is_match = ((edges >> STATE_BITS) & TOKEN_MASK) == token
            block_state = tl.max(tl.where(is_match, edges & STATE_MASK, ROOT_STATE))
            next_state = tl.maximum(next_state, block_state)
        keyword_state = fallback
    return next_state


@triton.jit
def _select_boosted_token(
    logits, keywords, keyword_state, last_token, repeat_level, max_boost, blank_id,
    VOCAB_SIZE, VOCAB_BLOCK,
):  # fmt: skip
    """Return one frame's best token and its boost level. `last_token` has `repeat_level`.

    `keyword_state` is `NO_STATE` for a stream without keywords.
    """
    is_blank = tl.arange(0, VOCAB_BLOCK) == blank_id
    scores = tl.where(is_blank, -float("inf"), _load_logits(logits, VOCAB_SIZE, VOCAB_BLOCK))
    best_score, best_token = tl.max(scores, 0, return_indices=True)
    boost_per_level, best_level = max_boost / MAX_BOOST_LEVEL, tl.zeros_like(best_token)
    if repeat_level > 0:
        repeat_score = tl.load(logits + last_token).to(tl.float32) + boost_per_level * repeat_level
        if repeat_score > best_score:
            best_score, best_token, best_level = repeat_score, last_token, repeat_level
    while keyword_state >= 0:
        edge_count, fallback = _load_header(keywords, keyword_state)
        for start in range(0, edge_count, EDGE_BLOCK):
            edges = _load_edges(keywords, keyword_state, start, edge_count)
            tokens = (edges >> STATE_BITS) & TOKEN_MASK
            levels = (edges >> LEVEL_SHIFT) & MAX_BOOST_LEVEL
            unboosted = tl.load(logits + tokens, levels > 0, -float("inf"))
            boosted = unboosted.to(tl.float32) + boost_per_level * levels
            block_score = tl.max(boosted)
            if block_score >= best_score:
                # A level fits in four bits, so one reduction finds both the token and its level.
                is_best = boosted == block_score
                packed = tl.min(tl.where(is_best, 16 * tokens + levels, 16 * VOCAB_SIZE))
                if (block_score > best_score) | (packed // 16 < best_token):  # as in argmax
                    best_score, best_token, best_level = block_score, packed // 16, packed % 16
        keyword_state = fallback
    blank_level = tl.where(best_level >= MIN_BLANK_BOOST_LEVEL, best_level, 0)
    score = tl.load(logits + best_token).to(tl.float32)
    score += BLANK_BOOST_FRACTION * boost_per_level * blank_level
    return tl.where(score >= tl.load(logits + blank_id), best_token, blank_id), best_level


@triton.jit
def _store_emission(emission, token, frame, logits, VOCAB_SIZE, VOCAB_BLOCK):
    logprob = 0.0
    if token >= 0:
        scores = _load_logits(logits, VOCAB_SIZE, VOCAB_BLOCK)
        max_score = tl.max(scores)
        shifted_score = tl.load(logits + token).to(tl.float32) - max_score
        logprob = shifted_score - tl.log(tl.sum(tl.exp(scores - max_score)))
    tl.store(emission + EMISSION_TOKEN, token)
    tl.store(emission + EMISSION_FRAME, frame)
    tl.store(emission + EMISSION_LOGPROB, logprob)


@triton.jit
def _store_state(state, batch_size, cursor, run_state, last_token, keyword_state):
    tl.debug_barrier()  # every warp must have loaded the previous state
    tl.store(state + batch_size * CURSOR, cursor)
    tl.store(state + batch_size * RUN_STATE, run_state)
    tl.store(state + batch_size * LAST_TOKEN, last_token)
    tl.store(state + batch_size * KEYWORD_STATE, keyword_state)


@triton.jit(do_not_specialize=["batch_size"])
def _decode_rnnt_kernel(
    logits, decode_state, keywords, emissions, batch_size, max_boost, blank_id,
    max_symbols_per_frame, FRAME_COUNT: tl.constexpr, VOCAB_SIZE: tl.constexpr,
    VOCAB_BLOCK: tl.constexpr, KEYWORD_STRIDE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    state = decode_state + row
    slot = tl.load(state + batch_size * SLOT).to(tl.int64)
    cursor = tl.load(state + batch_size * CURSOR)
    end = tl.load(state + batch_size * END)
    has_keywords = tl.load(state + batch_size * HAS_KEYWORDS) != 0
    symbol_count = tl.load(state + batch_size * RUN_STATE)
    last_token = tl.load(state + batch_size * LAST_TOKEN)
    keyword_state = tl.load(state + batch_size * KEYWORD_STATE)

    keywords += slot * KEYWORD_STRIDE
    logits += row.to(tl.int64) * FRAME_COUNT * VOCAB_SIZE
    token, frame = tl.zeros_like(cursor) + NO_TOKEN, cursor
    window_end = tl.minimum(cursor + FRAME_COUNT, end)
    while (token < 0) & (frame < window_end):
        best_token, _ = _select_boosted_token(
            logits + (frame - cursor) * VOCAB_SIZE, keywords,
            tl.where(has_keywords, keyword_state, NO_STATE), last_token,
            tl.zeros_like(symbol_count), max_boost, blank_id, VOCAB_SIZE, VOCAB_BLOCK,
        )  # fmt: skip
        token = tl.where(best_token == blank_id, NO_TOKEN, best_token)
        frame += tl.where(best_token == blank_id, 1, 0)
    emission = emissions + row * EMISSION_SIZE
    frame_logits = logits + (frame - cursor) * VOCAB_SIZE
    _store_emission(emission, token, frame, frame_logits, VOCAB_SIZE, VOCAB_BLOCK)

    symbol_count = tl.where(frame == cursor, symbol_count, 0)
    if token >= 0:
        symbol_count = (symbol_count + 1) % max_symbols_per_frame
        frame += tl.where(symbol_count == 0, 1, 0)
        last_token = token
        if has_keywords:
            keyword_state = _advance_keyword_state(keywords, keyword_state, token)
    _store_state(state, batch_size, frame, symbol_count, last_token, keyword_state)


@triton.jit(do_not_specialize=["batch_size"])
def _decode_ctc_kernel(
    logits, decode_state, keywords, emissions, batch_size, max_boost, blank_id,
    FRAME_COUNT: tl.constexpr, VOCAB_SIZE: tl.constexpr, VOCAB_BLOCK: tl.constexpr,
    KEYWORD_STRIDE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    state = decode_state + row
    slot = tl.load(state + batch_size * SLOT).to(tl.int64)
    end = tl.load(state + batch_size * END)
    has_keywords = tl.load(state + batch_size * HAS_KEYWORDS) != 0
    run_state = tl.load(state + batch_size * RUN_STATE)
    last_token = tl.load(state + batch_size * LAST_TOKEN)
    keyword_state = tl.load(state + batch_size * KEYWORD_STATE)

    keywords += slot * KEYWORD_STRIDE
    logits += row.to(tl.int64) * FRAME_COUNT * VOCAB_SIZE
    for frame in range(end):
        frame_logits = logits + frame * VOCAB_SIZE
        label, boost_level = _select_boosted_token(
            frame_logits, keywords, tl.where(has_keywords, keyword_state, NO_STATE), last_token,
            run_state - 1, max_boost, blank_id, VOCAB_SIZE, VOCAB_BLOCK,
        )  # fmt: skip
        is_new = (label != blank_id) & ((run_state == 0) | (label != last_token))
        token = tl.where(is_new, label, NO_TOKEN)
        emission = emissions + (row * FRAME_COUNT + frame) * EMISSION_SIZE
        _store_emission(emission, token, frame, frame_logits, VOCAB_SIZE, VOCAB_BLOCK)
        run_state = tl.where(label == blank_id, 0, 1 + boost_level)
        if token >= 0:
            last_token = token
            if has_keywords:
                keyword_state = _advance_keyword_state(keywords, keyword_state, token)
    _store_state(state, batch_size, end, run_state, last_token, keyword_state)


def _launch_decode_kernel(
    kernel, logits: Tensor, decode_state: Tensor, keywords: Tensor, emissions: Tensor, *scalars
) -> None:
    batch_size, frame_count, vocab_size = logits.shape
    kernel[(batch_size,)](
        logits, decode_state, keywords, emissions, batch_size, *scalars,
        frame_count, vocab_size, triton.next_power_of_2(vocab_size), keywords.shape[1],
        num_warps=4 if vocab_size <= 4096 else 16,
    )  # fmt: skip


def decode_rnnt_token(
    logits: Tensor,
    decode_state: Tensor,
    keywords: Tensor,
    max_boost: float,
    blank_id: int,
    max_symbols_per_frame: int,
) -> Tensor:
    emissions = logits.new_empty(len(logits), len(EmissionColumn), dtype=torch.float32)
    _launch_decode_kernel(
        _decode_rnnt_kernel, logits, decode_state, keywords, emissions,
        max_boost, blank_id, max_symbols_per_frame,
    )  # fmt: skip
    return emissions


def decode_ctc_frames(
    logits: Tensor, decode_state: Tensor, keywords: Tensor, max_boost: float, blank_id: int
) -> Tensor:
    emissions = ops.make_empty_emissions(logits)
    _launch_decode_kernel(
        _decode_ctc_kernel, logits, decode_state, keywords, emissions, max_boost, blank_id
    )
    return emissions
