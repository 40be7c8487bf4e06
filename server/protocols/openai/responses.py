"""Builds response models from transcripts. Durations and offsets are in seconds."""

import zlib
from collections.abc import Sequence
from statistics import fmean

from msgspec import UNSET, UnsetType

from models.types import ModelInfo, Transcript, Word, join_words
from server.protocols.openai.response_models import (
    Language,
    Segment,
    TextDeltaEvent,
    TextDoneEvent,
    TokenLogprob,
    TranscriptionResponse,
    Usage,
    VerboseTranscriptionResponse,
    WordTimestamp,
)
from server.transcription.segments import split_segments
from server.transcription.transcripts import (
    compute_word_probability,
    get_spoken_languages,
    join_transcripts,
)

TIME_DECIMALS = 3
PROBABILITY_DECIMALS = 4
SEEK_FRAMES_PER_SECOND = 100  # Whisper's `seek` counts mel frames


def build_json_response(
    transcripts: Sequence[Transcript], duration: float, *, include_logprobs: bool
) -> TranscriptionResponse:
    """Return the body for `response_format=json`."""
    return TranscriptionResponse(
        text=join_transcripts(transcripts),
        languages=build_languages(transcripts),
        usage=build_usage(duration),
        logprobs=build_logprobs(transcripts) if include_logprobs else UNSET,
    )


def build_verbose_response(
    transcripts: Sequence[Transcript],
    duration: float,
    model: ModelInfo,
    *,
    include_words: bool,
    is_translation: bool,
) -> VerboseTranscriptionResponse:
    """Return the body for `response_format=verbose_json`."""
    language_code = next(iter(get_spoken_languages(transcripts)), "")
    language_name = model.language_names.get(language_code, language_code)
    return VerboseTranscriptionResponse(
        task="translate" if is_translation else "transcribe",
        language="english" if is_translation else language_name,
        duration=round(duration, TIME_DECIMALS),
        text=join_transcripts(transcripts),
        segments=_build_segments(transcripts),
        usage=build_usage(duration),
        words=build_word_timestamps(transcripts) if include_words else UNSET,
    )


def build_delta_event(transcript: Transcript, *, include_logprobs: bool) -> TextDeltaEvent:
    """Return the server-sent event for one chunk or utterance of a file."""
    return TextDeltaEvent(
        delta=join_words(transcript.words),
        logprobs=build_logprobs([transcript]) if include_logprobs else UNSET,
        channel=_get_channel(transcript),
    )


def build_done_event(transcripts: Sequence[Transcript], *, include_logprobs: bool) -> TextDoneEvent:
    """Return the server-sent event for a whole file."""
    return TextDoneEvent(
        text=join_transcripts(transcripts),
        languages=build_languages(transcripts),
        logprobs=build_logprobs(transcripts) if include_logprobs else UNSET,
    )


def build_languages(transcripts: Sequence[Transcript]) -> list[Language]:
    """Return the `languages` field."""
    return [Language(code) for code in get_spoken_languages(transcripts)]


def build_usage(duration: float) -> Usage:
    """Return the `usage` field."""
    return Usage(seconds=round(duration, TIME_DECIMALS))


def build_word_timestamps(
    transcripts: Sequence[Transcript], offset: float = 0.0
) -> list[WordTimestamp]:
    """Return the `words` field, with `offset` added to every time."""
    return [
        WordTimestamp(
            word=word.text.strip(),
            start=round(offset + word.start, TIME_DECIMALS),
            end=round(offset + word.end, TIME_DECIMALS),
            probability=round(compute_word_probability(word), PROBABILITY_DECIMALS),
            channel=_get_channel(transcript),
        )
        for transcript in transcripts
        for word in transcript.words
    ]


def build_logprobs(transcripts: Sequence[Transcript]) -> list[TokenLogprob]:
    """Return the `logprobs` field."""
    return [
        TokenLogprob(
            token=token.token_bytes.decode(errors="ignore"),
            bytes=list(token.token_bytes),
            logprob=token.logprob,
        )
        for transcript in transcripts
        for word in transcript.words
        for token in word.tokens
    ]


def _build_segments(transcripts: Sequence[Transcript]) -> list[Segment]:
    segments: list[Segment] = []
    for transcript in transcripts:
        for words in split_segments(transcript.words, transcript.languages):
            segments.append(_build_segment(len(segments), transcript, words))
    return segments


def _build_segment(index: int, transcript: Transcript, words: Sequence[Word]) -> Segment:
    text = join_words(words)
    text_bytes = text.encode()
    tokens = [token for word in words for token in word.tokens]
    return Segment(
        id=index,
        seek=int(transcript.words[0].start * SEEK_FRAMES_PER_SECOND),
        start=round(words[0].start, TIME_DECIMALS),
        end=round(words[-1].end, TIME_DECIMALS),
        text=text,
        tokens=[token.id for token in tokens],
        temperature=0.0,
        avg_logprob=fmean(token.logprob for token in tokens),
        compression_ratio=len(text_bytes) / len(zlib.compress(text_bytes)),
        no_speech_prob=transcript.no_speech_prob,
        channel=_get_channel(transcript),
    )


def _get_channel(transcript: Transcript) -> int | UnsetType:
    return UNSET if transcript.channel is None else transcript.channel
