"""Transcribes with transformers' implementation of Nemotron, for `keel check`."""

import numpy as np
import torch
import transformers

from models.conformer.encoder import ENCODER_FRAME_MS
from models.families.nemotron.detokenizer import Detokenizer
from models.families.nemotron.padding import get_padded_sample_count
from models.interface import ReferenceFunction
from models.loading.checkpoint import Checkpoint, CheckpointError
from models.loading.tokenizer import HuggingFaceTokenizer
from models.types import SAMPLE_RATE, DecodeOptions


def load_reference(checkpoint: Checkpoint, torch_device: torch.device) -> ReferenceFunction:
    """Load the fp32 reference, which pads and chunks the audio as a `NemotronStream` does."""
    if checkpoint.nemo_path:
        raise CheckpointError("transformers cannot read a .nemo file, so there is no reference")
    model = checkpoint.load_model(checkpoint.config.architectures[0], dtype=torch.float32)
    model = model.to(torch_device)
    processor = transformers.AutoProcessor.from_pretrained(checkpoint.directory)
    tokenizer = HuggingFaceTokenizer(checkpoint.directory)
    max_chunk_frames = max(processor.supported_num_lookahead_tokens) + 1

    def transcribe(audio: np.ndarray, options: DecodeOptions, chunk_ms: int | None) -> str:
        chunk_frames = chunk_ms // ENCODER_FRAME_MS if chunk_ms else max_chunk_frames
        padded = np.pad(audio, (0, get_padded_sample_count(len(audio), chunk_frames) - len(audio)))
        is_prompted = options.language and hasattr(processor, "prompt_dictionary")
        prompt = {"language": options.language} if is_prompted else {}
        inputs = processor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt", **prompt)
        inputs["num_lookahead_tokens"] = chunk_frames - 1
        output = model.generate(**inputs.to(torch_device), max_new_tokens=len(padded) // 100)
        tokens = output.sequences[output.sequences != model.config.blank_token_id]
        detokenizer = Detokenizer(tokenizer)  # transformers keeps spelled-out tags and extra spaces
        return "".join(detokenizer.add(token, 0.0, 0.0, 0.0) for token in tokens.tolist()).strip()

    return transcribe
