"""Token timestamps from cross-attention weights and dynamic time warping (DTW)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models.families.whisper.encoder import WINDOW_FRAMES
from models.families.whisper.text_decoder import TextDecoder, get_cross_kv_offsets

MEDIAN_FILTER_FRAMES = 7


def compute_alignment_scores(decoder: TextDecoder, kv_offsets: Tensor, positions: Tensor) -> Tensor:
    """Return the alignment heads' standardised and filtered weights, [tokens, WINDOW_FRAMES].

    `kv_offsets` and `positions` are [tokens], and address decoded tokens of a single sequence.
    """
    pool = decoder.kv_pool
    frames = torch.arange(WINDOW_FRAMES, device=kv_offsets.device)
    slots = get_cross_kv_offsets(kv_offsets[:1]) + frames
    keys = torch.stack(
        [pool["kv"][layer, 0, head, slots] for layer, head in decoder.alignment_heads]
    ).float()
    queries = pool["queries"][kv_offsets + positions].transpose(0, 1).float()
    weights = (queries @ keys.mT * keys.shape[2] ** -0.5).softmax(2)  # [heads, tokens, frames]

    # Standardise over the tokens, without the padding rows, whose `kv_offsets` are 0.
    is_token = kv_offsets > 0
    token_mask, token_count = is_token[:, None], is_token.sum().clamp(min=1)
    mean = weights.where(token_mask, 0.0).sum(1, keepdim=True) / token_count
    weights = (weights - mean).where(token_mask, 0.0)
    weights /= (weights.square().sum(1, keepdim=True) / token_count).sqrt().clamp(min=1e-12)
    padded = F.pad(weights, (MEDIAN_FILTER_FRAMES // 2,) * 2, "reflect")
    return padded.unfold(2, MEDIAN_FILTER_FRAMES, 1).median(3).values.mean(0)


def find_start_frames(scores: np.ndarray) -> np.ndarray:
    """Return the frame at which the best DTW path through `scores` [tokens, frames] enters a row.

    A move along a row only adds scores, so each row is a running maximum over prefix sums.
    """
    token_count, frame_count = scores.shape
    inclusive_sums = scores.cumsum(1, dtype=np.float64)
    exclusive_sums = inclusive_sums - scores
    path_scores = np.empty(scores.shape)  # of the best path that ends at each element
    entry_scores = np.full(scores.shape, -np.inf)  # on entering a row there, minus the prefix sum
    path_scores[0] = inclusive_sums[0]
    for row in range(1, token_count):
        diagonal = np.concatenate([[-np.inf], path_scores[row - 1, :-1]])
        entry_scores[row] = np.maximum(path_scores[row - 1], diagonal) - exclusive_sums[row]
        path_scores[row] = np.maximum.accumulate(entry_scores[row]) + inclusive_sums[row]

    start_frames, frame = np.zeros(token_count, int), frame_count - 1
    for row in range(token_count - 1, 0, -1):
        start_frames[row] = frame = int(entry_scores[row, : frame + 1].argmax())
        if frame > 0 and path_scores[row - 1, frame - 1] > path_scores[row - 1, frame]:
            frame -= 1
    return start_frames
