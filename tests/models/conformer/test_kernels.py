"""Compares each Triton kernel of the conformer with its PyTorch reference."""

import numpy as np
import pytest
import torch

from models.conformer import ops as encoder_ops
from models.conformer.heads import ops as head_ops
from models.conformer.heads.automaton import KeywordAutomaton
from models.conformer.heads.layout import MAX_KEYWORD_ENTRIES, NO_TOKEN, ROOT_STATE, StateRow
from models.conformer.layout import make_chunk_table
from tests.support.kernels import DEVICE_TYPE, assert_kernel_matches

pytest.importorskip("triton")

from models.conformer import kernels as encoder_kernels
from models.conformer.heads import kernels as head_kernels

CHUNK_COUNT = 6
SLOT_COUNT = 5


def make_int_tensor(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE_TYPE)


def make_test_chunk_table(chunk_frames):
    """Return a first chunk, a second, one after the ring buffer wraps, and three of one stream."""
    return make_chunk_table(
        slot=make_int_tensor([1, 4, 2, 3, 3, 3]),
        position=make_int_tensor([0, 1, 1001, 1001, 1002, 1003]) * chunk_frames,
        in_batch_frames=make_int_tensor([0, 0, 0, 0, 1, 2]) * chunk_frames,
    )


def assert_encoder_kernel_matches(name, *arguments):
    assert_kernel_matches(encoder_ops, encoder_kernels, name, *arguments)


@pytest.mark.parametrize(("chunk_frames", "mel_bins"), [(1, 128), (2, 80), (7, 16)])
def test_subsampling_kernels_match_pytorch(noise, chunk_frames, mel_bins):
    chunk_table = make_test_chunk_table(chunk_frames)[:3]
    weight, bias = noise(9, 24), noise(24)
    mel = noise(3, 8 * chunk_frames + 7, mel_bins).float()
    stem_weight, stem_bias = noise(9, 24), noise(24)
    assert_encoder_kernel_matches(
        "subsample_mel", mel, chunk_table, stem_weight, stem_bias, weight, bias
    )
    x = noise(3, 2 * chunk_frames + 1, mel_bins // 4 + 1, 24)
    assert_encoder_kernel_matches("subsample_hidden", x, chunk_table, weight, bias)


@pytest.mark.parametrize(
    ("chunk_frames", "ring_size", "width"), [(1, 71, 128), (2, 72, 88), (4, 60, 256), (14, 84, 128)]
)
def test_attention_kernel_matches_pytorch(noise, chunk_frames, ring_size, width):
    head_count, frame_count = 2, CHUNK_COUNT * chunk_frames
    distance_count = ring_size + chunk_frames + 3
    position_scores = noise(head_count, frame_count, distance_count)
    position_bias = noise(head_count, distance_count)
    qkv, kv_cache = noise(frame_count, 3 * width), noise(SLOT_COUNT, ring_size, 2 * width)
    assert_encoder_kernel_matches(
        "attend", qkv, position_scores, position_bias, kv_cache, make_test_chunk_table(chunk_frames)
    )


@pytest.mark.parametrize(("chunk_frames", "width"), [(1, 128), (2, 96), (14, 64)])
def test_convolution_kernel_matches_pytorch(noise, chunk_frames, width):
    weight, bias, norm_scale, norm_shift = noise(9, width), noise(width), noise(width), noise(width)
    x = noise(CHUNK_COUNT * chunk_frames, 2 * width)
    conv_cache = noise(SLOT_COUNT, 8 + chunk_frames, width)
    chunk_table = make_test_chunk_table(chunk_frames)
    assert_encoder_kernel_matches(
        "convolve", x, weight, bias, norm_scale, norm_shift, conv_cache, chunk_table
    )


def make_decode_state():
    decode_state = torch.zeros(len(StateRow), 5, dtype=torch.int32, device=DEVICE_TYPE)
    decode_state[StateRow.SLOT] = make_int_tensor([0, 1, 2, 3, 1])
    decode_state[StateRow.END] = make_int_tensor([0, 6, 5, 6, 1])
    decode_state[StateRow.HAS_KEYWORDS] = make_int_tensor([0, 0, 1, 1, 1])
    decode_state[StateRow.LAST_TOKEN] = NO_TOKEN
    return decode_state


def make_keyword_rows(vocab_size):
    """Return four automata of overlapping keywords, in which each token spells one character."""
    rng = np.random.default_rng(0)
    rows = torch.zeros(4, MAX_KEYWORD_ENTRIES, dtype=torch.int32)
    for row, keyword_count in zip(rows, (1, 2, 8, 60)):
        automaton = KeywordAutomaton()
        if keyword_count == 60:  # unlikely tokens fill the kernel's first block of root edges
            automaton.add_edges(b"x", [(0, 1, list(range(7, min(vocab_size - 2, 300))))])
        for length in rng.integers(1, 7, keyword_count):
            tokens = rng.integers(5, size=length).tolist()
            spans = [(index, index + 1, [token]) for index, token in enumerate(tokens)]
            automaton.add_edges(bytes(tokens), spans)
        entries = torch.from_numpy(automaton.encode_row())
        row[: len(entries)] = entries
    return rows.to(DEVICE_TYPE)


@pytest.mark.parametrize("vocab_size", [12, 5000])
@pytest.mark.parametrize(
    ("name", "options"),
    [("decode_rnnt_token", {"max_symbols_per_frame": 3}), ("decode_ctc_frames", {})],
)
def test_decode_kernels_match_pytorch(noise, name, options, vocab_size):
    keywords, visited_states = make_keyword_rows(vocab_size), set()
    blank_id = vocab_size - 2
    options = options | {"max_boost": 3.1, "blank_id": blank_id}
    reference, kernel = getattr(head_ops, name).__wrapped__, getattr(head_kernels, name)
    expected_state, actual_state = make_decode_state(), make_decode_state()
    for _ in range(6):
        # Only a few tokens are likely, so that the emitted ones often continue a keyword.
        logits = noise(5, 6, vocab_size) - 9 * (torch.arange(vocab_size, device=DEVICE_TYPE) > 6)
        logits[:, :, blank_id] += 10.5
        expected = reference(logits.float(), expected_state, keywords, **options)
        actual = kernel(logits, actual_state, keywords, **options)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        assert torch.equal(actual_state, expected_state)
        visited_states.update(actual_state[StateRow.KEYWORD_STATE].tolist())
        for state in (actual_state, expected_state):
            cursor = state[StateRow.CURSOR]
            cursor.masked_fill_(cursor >= state[StateRow.END], 0)  # restart finished streams
    assert len(visited_states - {ROOT_STATE}) >= 3
