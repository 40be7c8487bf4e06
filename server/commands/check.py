"""`keel check`: compares Keel's transcripts with those of transformers on the same checkpoint."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import torch

from cuda_cache.cuda import open_device
from cuda_cache.device import Device
from cuda_cache.memory import MemoryScope
from models.audio.gain import FULL_SCALE
from models.loading.checkpoint import Checkpoint
from models.registry import get_model_class
from models.text.languages import resolve_language
from models.types import DecodeOptions, Token, Transcript
from server.audio.files import decode_file_chunks
from server.engine.loading import load_models
from server.settings import Settings

MAX_FILE_CHUNKS = 4


class _FinalTextListener:
    text = ""

    def on_text(
        self, text: str, consumed_samples: int, partial_text: str = "", tokens: Sequence[Token] = ()
    ) -> None:
        pass

    def on_final(self, transcript: Transcript) -> None:
        self.text = transcript.text

    def on_error(self, error: Exception) -> None:
        self.text = f"[{error}]"


@dataclass(frozen=True, kw_only=True)
class _KeelResult:
    label: str
    must_match: bool  # false in 8 or 16 bits, where rounding can change a near-tie
    options: DecodeOptions
    chunk_ms: int | None  # None for the file path
    texts: list[str]  # one for each file chunk


def check(settings: Settings, audio: Path, language: str | None) -> bool:
    """Print a comparison of the first minutes of `audio`. Return True if fp32 results match."""
    with audio.open("rb") as file:
        all_chunks = decode_file_chunks(file, settings.max_file_seconds)
        chunks = list(itertools.islice(all_chunks, MAX_FILE_CHUNKS))
    torch.backends.cudnn.allow_tf32 = False
    device = open_device(settings.device)
    results = _transcribe_with_keel(settings, device, chunks, language)
    if not any(result.must_match for result in results):
        fp32_settings = settings.model_copy(update={"precision": "fp32"})
        results += _transcribe_with_keel(fp32_settings, device, chunks, language)

    checkpoint = Checkpoint.find(settings.model[0])
    reference = get_model_class(checkpoint).load_reference(checkpoint, device.torch_device)
    clips = [np.frombuffer(pcm, np.int16).astype(np.float32) / FULL_SCALE for pcm in chunks]
    is_consistent = True
    for result in results:
        expected = [reference(clip, result.options, result.chunk_ms) for clip in clips]
        if not _print_comparison(result, expected) and result.must_match:
            is_consistent = False
    print(f"Keel and transformers {'agree' if is_consistent else 'DISAGREE'} on {checkpoint.name}.")
    return is_consistent


def _transcribe_with_keel(
    settings: Settings, device: Device, chunks: list[bytes], language: str | None
) -> list[_KeelResult]:
    """Transcribe `chunks` through the file path and the live path."""
    loaded = load_models(settings, device)
    [model] = loaded.models.values()
    info, results = model.info, []
    bit_count = _get_weight_bits(model.context.memory)
    options = DecodeOptions(resolve_language(language or "auto", info.language_aliases, info.name))
    for path_name, is_live in (("file", False), ("live", True)):
        listeners = [_FinalTextListener() for _ in chunks]
        for listener, pcm in zip(listeners, chunks):
            model.open_stream(options, listener, is_live).feed(pcm, is_last=True)
        loaded.executor.run_until_idle()
        result = _KeelResult(
            label=f"{path_name}, {bit_count} bits on {device.name}",
            must_match=bit_count == 32 or settings.precision == "fp32",
            options=options,
            chunk_ms=info.chunk_ms if is_live else None,
            texts=[listener.text for listener in listeners],
        )
        results.append(result)
    loaded.close()  # the next model needs the memory
    return results


def _get_weight_bits(memory: MemoryScope) -> int:
    """Return the width of a model's narrowest weights, which shows what `auto` selected."""
    dtypes = [d for d in memory.weight_dtypes if d.is_floating_point or d == torch.int8]
    return 8 * min(dtype.itemsize for dtype in dtypes)


def _print_comparison(result: _KeelResult, expected_texts: list[str]) -> bool:
    """Print the words that differ, and return True if there are none."""
    actual, expected = " ".join(result.texts).split(), " ".join(expected_texts).split()
    if actual == expected:
        print(f"{result.label}: the same: {' '.join(actual)[:60] or '(no speech)'}")
        return True
    print(f"{result.label}: differs{'' if result.must_match else ' (rounding can do this)'}")
    opcodes = SequenceMatcher(None, actual, expected, autojunk=False).get_opcodes()
    for operation, actual_start, actual_stop, expected_start, expected_stop in opcodes:
        if operation != "equal":
            keel_text = " ".join(actual[actual_start:actual_stop])
            reference_text = " ".join(expected[expected_start:expected_stop])
            print(f"  Keel {keel_text!r}, transformers {reference_text!r}")
    return False
