"""Converts the events of a `LiveSession` to realtime server events, and encodes them as JSON."""

import itertools
import secrets
from collections.abc import Callable

import msgspec
from msgspec import UNSET

from models.types import Transcript, Word
from server.protocols.openai import responses, server_events
from server.protocols.openai.errors import convert_error
from server.protocols.openai.response_models import TokenLogprob
from server.protocols.openai.session_config import INCLUDE_LOGPROBS, INCLUDE_WORDS, SessionConfig
from server.transcription import live_events
from server.transcription.live_session import SessionEnd

# The session events embed pydantic request models, whose null fields are omitted.
_encode = msgspec.json.Encoder(enc_hook=lambda params: params.model_dump(exclude_none=True)).encode


class EventSerializer:
    """Assigns the ids of one connection's events, and passes their UTF-8 JSON to `send_text`."""

    def __init__(self, send_text: Callable[[bytes], None]) -> None:
        self._send_text = send_text
        self._connection_id = secrets.token_hex(8)
        self._event_indices = itertools.count()
        self._previous_item_id: str | None = None
        self._include: list[str] = []

    def send_session(
        self,
        event_type: type[server_events.SessionCreatedEvent | server_events.SessionUpdatedEvent],
        config: SessionConfig,
        model_name: str,
    ) -> None:
        """Report `config` to the client, and apply its `include` list to later events."""
        self._include = config.include
        session = server_events.EffectiveSession(
            id=f"sess_{self._connection_id}",
            object="realtime.transcription_session",
            type="transcription",
            audio=server_events.EffectiveAudio(_build_effective_input(config, model_name)),
            include=config.include,
        )
        self._send_text(_encode(event_type(event_id=self._make_event_id(), session=session)))

    def send_error(self, error: Exception, client_event_id: str | None = None) -> None:
        """Report `error`. `client_event_id` identifies the client event that caused it."""
        self._send_text(_encode(self._build_error_event(error, client_event_id)))

    def send_session_error(self, session_end: SessionEnd) -> None:
        """Report the error of `session_end`, if any, and the audio that was not transcribed."""
        if session_end.error:
            event = self._build_error_event(session_end.error, client_event_id=None)
            loss = session_end.describe_untranscribed_audio()
            event.error.message = f"{event.error.message} {loss}".rstrip()
            self._send_text(_encode(event))

    def send_live_event(self, event: live_events.LiveEvent) -> None:
        """Send the server events that correspond to `event`."""
        self._send_text(_encode(self._convert_live_event(event)))
        if isinstance(event, live_events.TurnCommitted):
            self._send_item_added(self._make_item_id(event.turn_index))

    def _convert_live_event(self, event: live_events.LiveEvent) -> server_events.ServerEvent:
        if isinstance(event, live_events.TextDelta):  # the hot path; `match` is slower
            return server_events.DeltaEvent(
                event_id=self._make_event_id(),
                item_id=self._make_item_id(event.turn_index),
                content_index=0,
                delta=event.text,
                audio_end_ms=event.audio_end_ms,
                tentative=event.partial_text,
                logprobs=_build_delta_logprobs(event) if event.tokens else UNSET,
            )
        match event:
            case live_events.SpeechStarted():
                return server_events.SpeechStartedEvent(
                    event_id=self._make_event_id(),
                    item_id=self._make_item_id(event.turn_index),
                    audio_start_ms=event.audio_start_ms,
                )
            case live_events.SpeechStopped():
                return server_events.SpeechStoppedEvent(
                    event_id=self._make_event_id(),
                    item_id=self._make_item_id(event.turn_index),
                    audio_end_ms=event.audio_end_ms,
                )
            case live_events.TurnCommitted():
                return server_events.CommittedEvent(
                    event_id=self._make_event_id(),
                    item_id=self._make_item_id(event.turn_index),
                    previous_item_id=self._previous_item_id,
                )
            case live_events.TurnCompleted():
                return self._build_completed_event(event)
            case live_events.TurnFailed():
                return server_events.FailedEvent(
                    event_id=self._make_event_id(),
                    item_id=self._make_item_id(event.turn_index),
                    content_index=0,
                    error=convert_error(event.error).details,
                )
            case live_events.BufferCleared():
                return server_events.ClearedEvent(event_id=self._make_event_id())
            case live_events.InputRejected():
                return self._build_error_event(event.error, event.request_id)

    def _send_item_added(self, item_id: str) -> None:
        content = [server_events.ItemContent(type="input_audio")]
        item = server_events.ConversationItem(
            id=item_id, type="message", role="user", content=content
        )
        event = server_events.ItemAddedEvent(
            event_id=self._make_event_id(), previous_item_id=self._previous_item_id, item=item
        )
        self._previous_item_id = item_id
        self._send_text(_encode(event))

    def _build_completed_event(
        self, turn: live_events.TurnCompleted
    ) -> server_events.CompletedEvent:
        transcripts = [turn.transcript]
        event = server_events.CompletedEvent(
            event_id=self._make_event_id(),
            item_id=self._make_item_id(turn.turn_index),
            content_index=0,
            transcript=turn.transcript.text,
            languages=responses.build_languages(transcripts),
            usage=responses.build_usage(turn.duration_seconds),
        )
        if INCLUDE_WORDS in self._include and turn.transcript.has_word_timestamps:
            event.words = responses.build_word_timestamps(transcripts, turn.start_seconds)
        if INCLUDE_LOGPROBS in self._include:
            event.logprobs = responses.build_logprobs(transcripts)
        return event

    def _build_error_event(
        self, error: Exception, client_event_id: str | None
    ) -> server_events.ErrorEvent:
        fields = msgspec.structs.asdict(convert_error(error).details)
        details = server_events.EventErrorDetails(**fields, event_id=client_event_id)
        return server_events.ErrorEvent(event_id=self._make_event_id(), error=details)

    def _make_event_id(self) -> str:
        return f"event_{self._connection_id}_{next(self._event_indices)}"

    def _make_item_id(self, turn_index: int) -> str:
        return f"item_{self._connection_id}_{turn_index}"


def _build_delta_logprobs(delta: live_events.TextDelta) -> list[TokenLogprob]:
    word = Word(delta.text, start=0, end=0, tokens=list(delta.tokens))
    return responses.build_logprobs([Transcript(words=[word])])


def _build_effective_input(
    config: SessionConfig, model_name: str
) -> server_events.EffectiveAudioInput:
    audio_format = config.audio.input.format
    turn_detection = config.audio.input.turn_detection
    if turn_detection:  # `semantic_vad` is accepted, but runs the same detector
        turn_detection = turn_detection.model_copy(update={"type": "server_vad"})
    return server_events.EffectiveAudioInput(
        format=server_events.EffectiveAudioFormat(
            type=audio_format.type, rate=UNSET if audio_format.is_g711 else audio_format.rate
        ),
        transcription=config.audio.input.transcription.model_copy(update={"model": model_name}),
        turn_detection=turn_detection,
        noise_reduction=None,
    )
