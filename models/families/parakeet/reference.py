"""Transcribes with transformers' implementation of Parakeet, for `keel check`."""

import numpy as np
import torch
import transformers

from models.conformer.full_context.packing import count_frames
from models.families.parakeet.padding import get_silence_padding
from models.interface import ReferenceFunction
from models.loading.checkpoint import Checkpoint, CheckpointError
from models.types import SAMPLE_RATE, DecodeOptions


def load_reference(checkpoint: Checkpoint, torch_device: torch.device) -> ReferenceFunction:
    """Load the fp32 reference, which pads a short clip as `ParakeetRecognizer` does."""
    if checkpoint.nemo_path:
        raise CheckpointError("transformers cannot read a .nemo file, so there is no reference")
    model = checkpoint.load_model(checkpoint.config.architectures[0], dtype=torch.float32)
    model, config = model.to(torch_device), checkpoint.config
    processor = transformers.AutoProcessor.from_pretrained(checkpoint.directory)
    is_ctc = config.model_type == "parakeet_ctc"
    # `skip_special_tokens` keeps control tokens such as <|nospeech|>, which are not marked special.
    added_tokens = processor.tokenizer.get_added_vocab()
    skipped_ids = {token_id for token, token_id in added_tokens.items() if token.startswith("<")}
    skipped_ids.add(config.pad_token_id if is_ctc else config.blank_token_id)

    def transcribe(audio: np.ndarray, options: DecodeOptions, chunk_ms: int | None) -> str:
        padded = np.pad(audio, get_silence_padding(len(audio)))
        inputs = processor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt").to(torch_device)
        if is_ctc:
            labels = model.generate(**inputs)[0].unique_consecutive()
        else:
            max_steps = config.max_symbols_per_step * count_frames(len(padded))
            labels = model.generate(**inputs, max_new_tokens=max_steps).sequences[0]
        tokens = [label for label in labels.tolist() if label not in skipped_ids]
        return processor.tokenizer.decode(tokens, skip_special_tokens=True, group_tokens=False)

    return transcribe
