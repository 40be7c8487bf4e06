import numpy as np
import pytest
import torch

from cuda_cache.device import Device
from models.conformer.heads import ops
from models.conformer.heads.automaton import KeywordAutomaton
from models.conformer.heads.head import MAX_KEYWORD_BOOST, unbatch_output
from models.conformer.heads.layout import NO_TOKEN, EmissionColumn, StateRow
from models.loading.checkpoint import CheckpointError
from tests.support.data import get_test_checkpoint
from tests.support.model_harness import ModelHarness

BLANK = 9


def decode_ctc(chunks, keywords):
    """Return the emitted tokens. A frame lists its best token, and optionally a close second."""
    automaton = KeywordAutomaton()
    for keyword in keywords:  # each token spells one character
        spans = [(index, index + 1, [token]) for index, token in enumerate(keyword)]
        automaton.add_edges(bytes(keyword), spans)
    keyword_rows = torch.from_numpy(automaton.encode_row())[None]
    decode_state = torch.zeros(len(StateRow), 1, dtype=torch.int32)
    decode_state[StateRow.HAS_KEYWORDS] = bool(keywords)
    decode_state[StateRow.LAST_TOKEN] = NO_TOKEN
    tokens = []
    for chunk in chunks:
        logits = torch.full((1, len(chunk), BLANK + 1), -20.0)
        for frame, ranked_tokens in enumerate(chunk):
            logits[0, frame, ranked_tokens] = torch.tensor([0.0, -0.1])[: len(ranked_tokens)]
        decode_state[StateRow.CURSOR], decode_state[StateRow.END] = 0, len(chunk)
        emissions = ops.decode_ctc_frames(
            logits, decode_state, keyword_rows, MAX_KEYWORD_BOOST, BLANK
        )
        tokens += emissions[0, :, EmissionColumn.TOKEN].int().tolist()
    return [token for token in tokens if token != NO_TOKEN]


@pytest.mark.parametrize("split_index", range(1, 10))
def test_ctc_merges_repeats_and_boosts_keywords_across_chunk_boundary(split_index):
    frames = [[5, 1], [5, 1], [BLANK], [6, 2], [6, 2], [0], [BLANK, 3], [7], [BLANK], [7]]
    chunks = frames[:split_index], frames[split_index:]
    assert decode_ctc(chunks, []) == [5, 6, 0, 7, 7]
    assert decode_ctc(chunks, [(1,), (1, 2, 0, 3)]) == [1, 2, 0, 3, 7, 7]
    assert decode_ctc(chunks, [(5, 2, 0, 3)]) == [5, 2, 0, 3, 7, 7]
    assert decode_ctc(chunks, [(1, 2, 0, 3)]) == [5, 6, 0, 7, 7]  # a mere prefix has no boost
    assert decode_ctc(chunks, [(4, 2, 0, 3)]) == [5, 6, 0, 7, 7]  # its first token is not emitted
    assert decode_ctc(chunks, [(6, 0, 3)]) == [5, 6, 0, 7, 7]  # too short to outscore the blank
    overlapping_frames = [[8], *frames]
    chunks = overlapping_frames[:split_index], overlapping_frames[split_index:]
    assert decode_ctc(chunks, [(8, 5, 4), (5, 2, 0, 3)]) == [8, 5, 2, 0, 3, 7, 7]


def test_unbatch_output_returns_each_streams_cursor_and_tokens_in_order():
    no_emission = [NO_TOKEN, 0, 0]
    output = np.array(
        [
            [2, *no_emission, *no_emission, *no_emission],
            [1, 7, 0, -0.5, *no_emission, 0, 1, -0.25],
            [3, *no_emission, 4, 2, -1.0, *no_emission],
        ],
        np.float32,
    )
    assert list(unbatch_output(output)) == [
        (2, ()),
        (1, ((7, 0, -0.5), (0, 1, -0.25))),
        (3, ((4, 2, -1.0),)),
    ]


def test_loading_fails_if_checkpoint_lacks_requested_head():
    with pytest.raises(CheckpointError, match="nemotron-en has no ctc head"):
        ModelHarness(get_test_checkpoint("nemotron-en"), Device(), head="ctc")
