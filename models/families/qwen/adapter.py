"""Qwen3-ASR's steps around generation: the prompt, the output's header and word alignment."""

from dataclasses import dataclass

import numpy as np

from cuda_cache.lease import Lease
from models.autoregressive.detokenizer import DetokenizedOutput
from models.autoregressive.recognizer import EncodedPrompt, OutputHeader
from models.auxiliary.interface import Aligner
from models.families.qwen.audio_prompt import AudioPromptEncoder
from models.families.qwen.template import PromptTemplate
from models.types import DecodeOptions


@dataclass(frozen=True, kw_only=True)
class QwenAdapter:
    """A `FamilyAdapter`. Word timestamps require `aligner`."""

    prompt_encoder: AudioPromptEncoder
    template: PromptTemplate
    aligner: Aligner | None

    async def encode_audio(
        self, samples: np.ndarray, options: DecodeOptions, max_new_tokens: int, kv_lease: Lease
    ) -> EncodedPrompt:
        kv_offset, tokens = await self.prompt_encoder.encode_prompt(
            samples,
            prefix=self.template.build_prefix(options),
            suffix=self.template.get_suffix(options.language),
            max_new_tokens=max_new_tokens,
            kv_lease=kv_lease,
        )
        return EncodedPrompt(
            samples=samples,
            kv_lease=kv_lease,
            kv_offset=kv_offset,
            tokens=tokens,
            max_new_tokens=max_new_tokens,
            language=options.language,
        )

    def parse_header(self, prompt: EncodedPrompt, output_tokens: list[int]) -> OutputHeader:
        if prompt.language:  # the prompt already ends with the header
            return OutputHeader(language=prompt.language)
        return self.template.parse_header(output_tokens)

    async def align_words(
        self, prompt: EncodedPrompt, output: DetokenizedOutput, language: str | None
    ) -> bool:
        if self.aligner is None:
            return False
        prompt.kv_lease.release()  # other sequences can use the slots while the aligner runs
        return await self.aligner.align_words(output.words, prompt.samples, language)
