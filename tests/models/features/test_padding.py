import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.features.padding import extract_blocks, reflect_pad


@given(sample_count=st.integers(1, 40), zero_count=st.integers(0, 20), margin=st.integers(1, 8))
def test_reflect_pad_matches_numpy(sample_count, zero_count, margin):
    samples = np.arange(1, sample_count + 1, dtype=np.int16)
    length = max(sample_count + zero_count, margin + 1)
    expected = np.pad(np.pad(samples, (0, length - sample_count)), margin, "reflect")
    assert np.concatenate(reflect_pad(samples, length, margin)).tolist() == expected.tolist()


@given(st.lists(st.integers(1, 4), min_size=1), st.integers(1, 5), st.integers(0, 3))
def test_extract_blocks_reads_each_block_from_its_own_clip(block_counts, stride, overlap):
    size = stride + overlap
    clips = [100 * n + torch.arange(count * (size + 1)) for n, count in enumerate(block_counts)]
    block_index = torch.cat([torch.arange(count) for count in block_counts])
    expected = [clip.unfold(0, size, stride)[:count] for clip, count in zip(clips, block_counts)]
    actual = extract_blocks(torch.cat(clips).view(-1, size + 1), block_index, size, stride)
    assert torch.equal(actual, torch.cat(expected))
