"""`/v1/realtime`: OpenAI's realtime transcription protocol, served by one `LiveSession`."""

from fastapi import APIRouter, WebSocket, status

from server.protocols.openai import client_events, server_events
from server.protocols.openai.errors import EXPECTED_ERRORS
from server.protocols.openai.event_serializer import EventSerializer
from server.protocols.openai.session_config import SessionConfig
from server.protocols.websocket_fast_path import get_fast_path
from server.protocols.websocket_session import WebSocketReader
from server.transcription.live_session import EndReason, LiveSession, open_live_session

router = APIRouter()

SUBPROTOCOL = "realtime"
CLOSE_CODES = {
    EndReason.IDLE_TIMEOUT: status.WS_1000_NORMAL_CLOSURE,
    EndReason.FINISHED: status.WS_1001_GOING_AWAY,  # only a drain finishes a realtime session
}
UPDATE_REPLY_TYPES = {
    client_events.SessionUpdateEvent: server_events.SessionUpdatedEvent,
    client_events.BetaSessionUpdateEvent: server_events.BetaSessionUpdatedEvent,
}


class ClientEventHandler:
    """Applies the events of one client to its session."""

    def __init__(
        self, session: LiveSession, config: SessionConfig, serializer: EventSerializer
    ) -> None:
        self._session = session
        self._config = config
        self._serializer = serializer

    def handle_text(self, text: str) -> bytes:
        """Apply the event in `text` and return its audio. An invalid event gets an error event."""
        try:
            match event := client_events.parse_event(text):
                case client_events.AppendEvent():
                    return event.audio
                case client_events.CommitEvent():
                    self._session.commit(client_events.truncate_event_id(event.event_id))
                case client_events.ClearEvent():
                    self._session.clear()
                case client_events.SessionUpdateEvent():
                    self._update_session(event)
        except EXPECTED_ERRORS as error:
            self._serializer.send_error(error, client_events.extract_event_id(text))
        return b""

    def _update_session(self, event: client_events.SessionUpdateEvent) -> None:
        """Apply `event` atomically: the previous settings remain if it is invalid."""
        config = self._config.apply_update(client_events.parse_session_update(event.session))
        live_config = config.resolve_live_config(self._session.get_models())
        self._config = config
        self._session.configure(live_config)
        self._serializer.send_session(
            UPDATE_REPLY_TYPES[type(event)], config, live_config.model.name
        )


@router.websocket("/v1/realtime")
async def serve_realtime(websocket: WebSocket) -> None:
    """Serve one connection. An error before `accept` becomes an HTTP error response."""
    engine_pool, settings = websocket.app.state.engine_pool, websocket.app.state.settings
    config = _build_initial_config(websocket)
    live_config = config.resolve_live_config(engine_pool.get_models())
    connection = get_fast_path(websocket.scope)
    serializer = EventSerializer(connection.send_text)
    async with open_live_session(
        engine_pool,
        live_config,
        spool_quota=websocket.app.state.spool_quota,
        on_event=serializer.send_live_event,
        idle_timeout=settings.stream_idle_seconds,
    ) as session:
        subprotocol = SUBPROTOCOL if SUBPROTOCOL in websocket.scope["subprotocols"] else None
        await websocket.accept(subprotocol)
        serializer.send_session(server_events.SessionCreatedEvent, config, live_config.model.name)
        handler = ClientEventHandler(session, config, serializer)
        session_end = await session.run(WebSocketReader(connection, session, handler.handle_text))
    # The stream slot has been released, so a client that reads slowly does not hold it.
    serializer.send_session_error(session_end)
    await connection.close(CLOSE_CODES.get(session_end.reason, status.WS_1011_INTERNAL_ERROR))


def _build_initial_config(websocket: WebSocket) -> SessionConfig:
    # Pipecat appends its own query string to a URL that already has one.
    model_name = websocket.query_params.get("model", "").partition("?")[0]
    return SessionConfig().apply_update(
        {"audio": {"input": {"transcription": {"model": model_name}}}}
    )
