"""Runs Parakeet's recognizer directly, without the VAD."""

from unittest.mock import patch

from models.conformer.heads.head import TokenSpan
from models.types import DecodeOptions


def recognize_clips(harness, recordings):
    """Return the `Hypothesis` of each recording. They are batched together."""
    recognize = harness.model.recognizer.recognize_window
    return harness.run_coroutines(recognize(samples, DecodeOptions(), ()) for samples in recordings)


def encode_clips(harness, recordings):
    """Return the frames that the head receives for each recording."""
    recognizer, frames_by_call = harness.model.recognizer, []

    async def record_frames(slot, frame_count, has_keywords):
        frames_by_call.append(recognizer.pool["frames"][slot, :frame_count].clone())
        return [TokenSpan(len(frames_by_call) - 1, 0.0, 0, 1)]  # the token identifies the call

    with patch.object(recognizer, "_decode_clip", record_frames):
        hypotheses = recognize_clips(harness, recordings)
    return [frames_by_call[hypothesis.tokens[0]] for hypothesis in hypotheses]
