"""The settings of a realtime session, as `session.update` events specify them."""

from functools import reduce
from typing import Any, Literal, Self

from msgspec.structs import replace
from pydantic import BaseModel, Field, ValidationError

from models.types import ModelInfo
from server.audio.live import G711_CODECS, G711_SAMPLE_RATE, InputSampleRate
from server.ipc.messages import TurnDetectionConfig
from server.protocols.openai.beta_fields import convert_beta_fields
from server.protocols.openai.errors import convert_validation_error
from server.protocols.openai.params import ALIASES_WITHOUT_VAD, ShortString, TranscriptionParams
from server.transcription.live_session import AudioFormat, LiveSessionConfig

INCLUDE_WORDS = "item.input_audio_transcription.words"
INCLUDE_LOGPROBS = "item.input_audio_transcription.logprobs"
MAX_MERGE_DEPTH = 4  # bounds the recursion on client input; the settings nest less deeply

AudioEncoding = Literal["audio/pcm", "audio/pcmu", "audio/pcma"]

_VAD_DEFAULTS = TurnDetectionConfig()


class AudioFormatParams(BaseModel):
    type: AudioEncoding = "audio/pcm"
    rate: InputSampleRate = 24000

    @property
    def is_g711(self) -> bool:
        """Whether the encoding has a fixed sample rate, so that `rate` does not apply."""
        return self.type in G711_CODECS


class TurnDetectionParams(BaseModel):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(_VAD_DEFAULTS.threshold, ge=0, le=1)
    prefix_padding_ms: int = Field(_VAD_DEFAULTS.prefix_padding_ms, ge=0, le=10_000)
    silence_duration_ms: int = Field(_VAD_DEFAULTS.silence_duration_ms, ge=0, le=60_000)


class AudioInputParams(BaseModel):
    format: AudioFormatParams = AudioFormatParams()
    transcription: TranscriptionParams = TranscriptionParams()
    turn_detection: TurnDetectionParams | None = TurnDetectionParams()


class AudioParams(BaseModel):
    input: AudioInputParams = AudioInputParams()


class SessionConfig(BaseModel):
    """The `session` object of a `session.update` event, accumulated over a connection."""

    audio: AudioParams = AudioParams()
    include: list[ShortString] = Field([], max_length=16)

    def apply_update(self, update: dict[str, Any]) -> Self:
        """Return a copy with `update` merged in, or raise `ApiError` if the result is invalid."""
        updates = [convert_beta_fields(update), update]
        # The fields that `update` alone sets, which imply changes to other fields.
        requested = self._merge_updates({}, updates).audio.input
        implied = {"audio": {"input": self._get_implied_changes(requested)}}
        return self._merge_updates(self.model_dump(), [implied, *updates])

    def _get_implied_changes(self, requested: AudioInputParams) -> dict[str, Any]:
        """Return the changes to `audio.input` that precede an update of the `requested` fields."""
        changes: dict[str, Any] = {}
        transcription = requested.transcription
        if transcription.language is not None or transcription.languages is not None:
            changes["transcription"] = {"language": None, "languages": None}
        if (
            transcription.model in ALIASES_WITHOUT_VAD
            and transcription.model != self.audio.input.transcription.model
            and "turn_detection" not in requested.model_fields_set
        ):
            changes["turn_detection"] = None
        return changes

    @classmethod
    def _merge_updates(cls, current: dict[str, Any], updates: list[dict[str, Any]]) -> Self:
        try:
            return cls.model_validate(reduce(_merge_update, updates, current))
        except ValidationError as error:
            raise convert_validation_error(error) from None

    def resolve_live_config(self, models: list[ModelInfo]) -> LiveSessionConfig:
        """Return the protocol-neutral settings, or raise `TranscriptionError`."""
        audio_format, transcription = self.audio.input.format, self.audio.input.transcription
        model, options = transcription.resolve_request(models, word_timestamps=False)
        if INCLUDE_WORDS in self.include and model.has_word_timestamps:
            options = replace(options, word_timestamps=True)
        if INCLUDE_LOGPROBS in self.include:
            options = replace(options, delta_tokens=True)
        turn_detection = None
        if params := self.audio.input.turn_detection:
            turn_detection = TurnDetectionConfig(**params.model_dump(exclude={"type"}))
        return LiveSessionConfig(
            model=model,
            options=options,
            audio_format=AudioFormat(
                encoding=audio_format.type,
                sample_rate=G711_SAMPLE_RATE if audio_format.is_g711 else audio_format.rate,
            ),
            turn_detection=turn_detection,
        )


def _merge_update(
    current: dict[str, Any], update: dict[str, Any], remaining_depth: int = MAX_MERGE_DEPTH
) -> dict[str, Any]:
    """An absent key keeps its value. Null restores the default, or disables `turn_detection`."""
    merged = dict(current)
    for key, value in update.items():
        if isinstance(value, dict) and remaining_depth:
            nested = current[key] if isinstance(current.get(key), dict) else {}
            merged[key] = _merge_update(nested, value, remaining_depth - 1)
        elif value is None and key != "turn_detection":
            merged.pop(key, None)
        else:
            merged[key] = value
    return merged
