import pytest
import torch
import transformers

from models.audio.gain import FULL_SCALE
from models.types import SAMPLE_RATE
from tests.support.data import WHISPER_TINY
from tests.support.model_harness import ModelHarness, make_fp32_device


@pytest.fixture(scope="module")
def harness(device_type):
    """whisper-tiny in fp32 with the full padding, as transformers computes it."""
    return ModelHarness(WHISPER_TINY, make_fp32_device(device_type), full_window=True)


@pytest.fixture(scope="module")
def generate_reference(device_type):
    """A function that runs `generate` of transformers on int16 samples."""
    processor = transformers.AutoProcessor.from_pretrained(WHISPER_TINY)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        WHISPER_TINY, attn_implementation="eager", dtype=torch.float32
    ).to(device_type)

    def generate_tokens(samples, prompt=None, **options):
        inputs = processor(
            samples / FULL_SCALE,
            sampling_rate=SAMPLE_RATE,
            return_tensors="pt",
            return_attention_mask=True,
        )
        if prompt:
            prompt_ids = processor.get_prompt_ids(prompt, return_tensors="pt")
            options["prompt_ids"] = prompt_ids.to(device_type)
        return model.generate(**inputs.to(device_type), task="transcribe", **options)

    return generate_tokens
