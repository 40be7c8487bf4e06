"""Runs a `LiveSession` in virtual time, with a `FakeEngineClient`."""

import asyncio
import contextlib
from types import SimpleNamespace
from unittest import mock

from models.types import SAMPLE_RATE, DecodeOptions
from server.transcription import audio_timeout, live_sender, live_session
from server.transcription.live_session import AudioFormat, LiveSession, LiveSessionConfig
from server.transcription.spool import MAX_SESSION_SPOOL_BYTES, Spool, SpoolQuota
from tests.server.transcription.fake_engine_client import FakeEngineClient, make_model_info


def make_config(sample_rate=SAMPLE_RATE, turn_detection=None, **options):
    return LiveSessionConfig(
        model=make_model_info(),
        options=DecodeOptions(**options),
        audio_format=AudioFormat(encoding="audio/pcm", sample_rate=sample_rate),
        turn_detection=turn_detection,
    )


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Advances its clock to the next timer instead of waiting for it."""

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector.select = self._skip_timeout

    def time(self):
        return self._now

    def _skip_timeout(self, timeout):
        self._now += timeout
        return []


class SessionHarness(contextlib.ExitStack):
    """The session's tasks run only inside `advance_time`. `events` records its events."""

    idle_timeout = 60

    def __init__(self, max_spool_bytes=MAX_SESSION_SPOOL_BYTES):
        super().__init__()
        self.client, self.events, self.draining = FakeEngineClient(), [], asyncio.Event()
        self.get_requests = self.client.get_requests
        self.reader = SimpleNamespace(has_unread_input=False, run=asyncio.Event().wait)
        self.quota = SpoolQuota(lambda: 1)
        spool = self.enter_context(contextlib.closing(Spool(self.quota, max_spool_bytes)))
        self._runner = self.enter_context(asyncio.Runner(loop_factory=VirtualTimeLoop))
        self._loop = self._runner.get_loop()
        for module in (audio_timeout, live_sender, live_session):
            clock = SimpleNamespace(monotonic=self._loop.time)
            self.enter_context(mock.patch.object(module, "time", clock))
        self._loop.run_until_complete(self._start_session(spool))

    async def _start_session(self, spool):
        self.session = LiveSession(
            channel=self.client.channel,
            spool=spool,
            config=make_config(),
            on_event=self.events.append,
            idle_timeout=self.idle_timeout,
            draining=self.draining,
        )
        self._run_task = asyncio.create_task(self.session.run(self.reader))

    @property
    def session_end(self):
        return self._run_task.result() if self._run_task.done() else None

    def advance_time(self, seconds=0.001):
        self._loop.run_until_complete(asyncio.sleep(seconds))

    def deliver_reply(self, reply_type, *args, **kwargs):
        self.client.channel.handle_reply(reply_type(self.client.channel.id, *args, **kwargs))
        self.advance_time()
