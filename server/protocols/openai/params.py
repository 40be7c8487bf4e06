"""The transcription parameters that file requests and realtime sessions have in common."""

from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints

from models.types import DecodeOptions, ModelInfo
from server.transcription.options import find_candidate_models, resolve_decode_options, select_model

# OpenAI's model names, which its clients send by default. Each is the same as no name.
ALIASES_WITHOUT_VAD = {"gpt-live-transcribe", "gpt-realtime-whisper"}
DEFAULT_MODEL_ALIASES = ALIASES_WITHOUT_VAD | {
    "whisper-1",
    "gpt-transcribe",
    "gpt-4o-transcribe",
    "gpt-4o-transcribe-diarize",
    "gpt-4o-mini-transcribe",
    "gpt-4o-mini-transcribe-2025-12-15",
}

ShortString = Annotated[str, StringConstraints(max_length=200, strip_whitespace=True)]


class TranscriptionParams(BaseModel):
    model: ShortString | None = None
    language: ShortString | None = None
    languages: list[ShortString] | None = Field(None, max_length=100)
    prompt: str | None = Field(None, max_length=16_000)
    keywords: list[ShortString] | None = Field(None, max_length=1000)

    def resolve_request(
        self, models: list[ModelInfo], *, word_timestamps: bool, translate: bool = False
    ) -> tuple[ModelInfo, DecodeOptions]:
        """Return the one of `models` that serves the request, and its options.

        `language` takes precedence over `languages`. Raises `TranscriptionError`.
        """
        languages = [self.language] if self.language else self.languages or []
        candidates = find_candidate_models(self.model, models, DEFAULT_MODEL_ALIASES)
        model = select_model(candidates, languages=languages, translate=translate)
        return model, resolve_decode_options(
            model,
            languages=languages,
            prompt=self.prompt or "",
            keywords=self.keywords or [],
            word_timestamps=word_timestamps,
            translate=translate,
            allow_fallback_model=len(candidates) > 1,
        )
