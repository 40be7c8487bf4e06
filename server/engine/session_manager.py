"""The open channels of every front end: admission control, message routing and closing."""

from dataclasses import dataclass, field
from functools import partial

from models.batching.isolation import fail_request
from server.engine.errors import make_channel_error
from server.engine.file_session import EngineFileSession
from server.engine.live_session import EngineLiveSession
from server.engine.loading import LoadedModels
from server.engine.metrics import EngineMetrics, SessionCount, TrafficStats
from server.engine.scheduler import get_prefetch_limit
from server.ipc import messages

Session = EngineLiveSession | EngineFileSession


@dataclass
class FrontendState:
    """One front end's sessions by channel id, and the replies that have not been sent to it."""

    sessions: dict[int, Session] = field(default_factory=dict)
    outbox: list[messages.Reply] = field(default_factory=list)


class SessionManager:
    def __init__(self, loaded: LoadedModels) -> None:
        self.frontends: dict[bytes, FrontendState] = {}  # by ZeroMQ identity
        self._loaded = loaded
        self._traffic = TrafficStats(
            streams=SessionCount(loaded.max_streams), files=SessionCount(loaded.max_files)
        )
        self._metrics = EngineMetrics(loaded.memory, self._traffic)
        self._throttled_sessions: list[EngineLiveSession] = []
        self._new_files: list[EngineFileSession] = []

    @property
    def has_live_sessions(self) -> bool:
        return self._traffic.streams.active > 0

    def handle_messages(self, sender: bytes, batch: list[messages.Request]) -> None:
        """Route a batch from the front end `sender`. An exception fails only its own channel."""
        if batch and isinstance(batch[0], messages.Handshake):
            self._register_frontend(sender)
        if (frontend := self.frontends.get(sender)) is None:
            return  # it was sent to the engine that this one replaced
        for message in batch:
            session = frontend.sessions.get(message.channel_id)
            try:
                if type(message) is messages.Audio and type(session) is EngineLiveSession:
                    session.append_audio(message)  # the hot path
                elif session is None:
                    self._handle_sessionless_message(frontend, message)
                else:
                    self._handle_session_message(session, message)
            except Exception as error:
                fail_request(partial(_fail_channel, frontend, message.channel_id), error)

    def pop_new_files(self) -> list[EngineFileSession]:
        """Return the files that were admitted since the previous call."""
        new_files, self._new_files = self._new_files, []
        return new_files

    def grant_credits(self) -> None:
        """Let each throttled session receive more audio if its backlog has shrunk."""
        self._throttled_sessions = [
            session for session in self._throttled_sessions if not session.grant_credits()
        ]

    def _register_frontend(self, sender: bytes) -> None:
        if previous := self.frontends.get(sender):
            for session in list(previous.sessions.values()):
                session.lease.release()
        models = [model.info for model in self._loaded.models.values()]
        limits = {info.name: get_prefetch_limit(info.max_concurrent_file_chunks) for info in models}
        self.frontends[sender] = FrontendState(outbox=[messages.Ready(0, models, limits)])

    def _handle_session_message(self, session: Session, message: messages.Request) -> None:
        if isinstance(message, messages.Close):
            session.lease.release()
        elif isinstance(session, EngineFileSession):
            assert isinstance(message, messages.FileChunk)
            session.add_chunk(message)
        else:
            assert isinstance(message, messages.Control)
            session.handle_command(message)
            if isinstance(message, messages.CreditRequest):
                self._throttled_sessions.append(session)

    def _handle_sessionless_message(
        self, frontend: FrontendState, message: messages.Request
    ) -> None:
        """Messages for a session that has already closed are dropped here."""
        match message:
            case messages.OpenLive():
                self._open_session(frontend, message, EngineLiveSession, self._traffic.streams)
            case messages.OpenFile():
                self._open_session(frontend, message, EngineFileSession, self._traffic.files)
            case messages.LatencyReport(seconds=latencies):
                self._traffic.record_latencies(latencies)
            case messages.MetricsRequest(channel_id):
                frontend.outbox.append(messages.MetricsReply(channel_id, self._metrics.render()))

    def _open_session(
        self,
        frontend: FrontendState,
        request: messages.Open,
        session_class: type[Session],
        count: SessionCount,
    ) -> None:
        channel_id, send = request.channel_id, frontend.outbox.append
        if count.active >= count.limit:
            if request.is_last_engine:
                self._traffic.rejection_count += 1
            send(messages.Rejected(channel_id, count.limit))
            return

        def remove_session() -> None:
            count.active -= 1
            del frontend.sessions[channel_id]

        session = session_class(channel_id, send, self._loaded, self._traffic)
        count.active += 1
        frontend.sessions[channel_id] = session
        session.lease.add_cleanup(remove_session)
        send(messages.Opened(channel_id))
        if isinstance(session, EngineFileSession):
            self._new_files.append(session)


def _fail_channel(frontend: FrontendState, channel_id: int, error: Exception) -> None:
    frontend.outbox.append(make_channel_error(channel_id, error))
    if session := frontend.sessions.get(channel_id):
        session.lease.release()
