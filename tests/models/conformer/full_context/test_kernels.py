"""Each Triton kernel of the full-context encoder gives the result of its PyTorch reference."""

import pytest
import torch

from models.conformer.blocks import ENCODER_FRAME_SAMPLES
from models.conformer.full_context import kernels, ops
from models.conformer.full_context.packing import MAX_CLIP_FRAMES, PackedClips, count_blocks
from tests.support.kernels import DEVICE_TYPE
from tests.support.model_harness import compute_relative_error

# The frame count of each clip. A count of 0 is a padding row.
BATCHES = {
    "one_frame": [1],
    "several_clips_in_a_query_block": [3, 4, 1, 9, 7, 2],
    "clips_across_query_blocks": [5, 70, 33, 0],
    "query_blocks_of_only_padding": [6, *[0] * 33],
}


def make_bounds(frame_counts):
    sample_counts = [frame_count * ENCODER_FRAME_SAMPLES for frame_count in frame_counts]
    rows = [(index, count) for count in sample_counts for index in range(count_blocks(count))]
    block_index, sample_count = torch.tensor(rows, device=DEVICE_TYPE).T
    return PackedClips(block_index=block_index, sample_count=sample_count).make_bounds()


def assert_clip_frames_match(name, tensors, bounds):
    """The output for a padding frame only has to be finite."""
    copies = [tensor.float().clone() for tensor in tensors]
    expected = getattr(ops, name).__wrapped__(*copies, bounds.start, bounds.stop)
    actual = getattr(kernels, name)(*tensors, bounds.start, bounds.stop)
    assert actual.shape == expected.shape
    assert actual.isfinite().all()
    is_audio = torch.arange(len(actual), device=DEVICE_TYPE) < bounds.stop
    tolerance = 1e-5 if actual.dtype == torch.float32 else 1e-2
    assert compute_relative_error(actual[is_audio], expected[is_audio]) < tolerance


def check_attend(noise, frame_counts, head_count, head_dim):
    bounds, distance_count = make_bounds(frame_counts), 2 * MAX_CLIP_FRAMES
    qkv = noise(len(bounds.start), 3 * head_count * head_dim)
    position_keys = noise(head_count, head_dim, distance_count)
    position_bias = noise(head_count, distance_count)
    assert_clip_frames_match("attend", [qkv, position_keys, position_bias], bounds)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("head_dim", [11, 24, 128])
def test_attend_matches_reference(noise, batch, head_dim):
    check_attend(noise, BATCHES[batch], head_count=2, head_dim=head_dim)


def test_attend_matches_reference_at_the_longest_distance(noise):
    check_attend(noise, [MAX_CLIP_FRAMES - 1], head_count=1, head_dim=24)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("width", "kernel_size"), [(88, 5), (256, 9)])
def test_convolve_matches_reference(noise, batch, width, kernel_size):
    bounds = make_bounds(BATCHES[batch])
    tensors = [noise(len(bounds.start), 2 * width), noise(kernel_size, width), noise(width)]
    assert_clip_frames_match("convolve", tensors, bounds)
