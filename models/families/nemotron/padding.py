"""The silence that is appended to an utterance."""

from models.conformer.encoder import ENCODER_FRAME_SAMPLES, LEFT_CONTEXT_SAMPLES, get_window_samples

# The model emits a word only after it has encoded some of the audio that follows the word.
TAIL_PADDING_SAMPLES = 8 * ENCODER_FRAME_SAMPLES


def count_chunks(sample_count: int, chunk_frames: int) -> int:
    """Return the number of chunks that cover an utterance and its tail padding."""
    return -(-(sample_count + TAIL_PADDING_SAMPLES) // (chunk_frames * ENCODER_FRAME_SAMPLES))


def get_padded_sample_count(sample_count: int, chunk_frames: int) -> int:
    """Return the length of an utterance that is padded to the end of its last chunk's window."""
    frame_count = count_chunks(sample_count, chunk_frames) * chunk_frames
    return get_window_samples(frame_count) - LEFT_CONTEXT_SAMPLES
