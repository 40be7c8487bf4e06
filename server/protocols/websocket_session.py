"""Connects a websocket to a `LiveSession`, with backpressure in both directions.

This is common to every websocket protocol: a binary frame is audio, and a protocol supplies the
handler of text frames.
"""

from collections.abc import Callable, Iterator

from server.protocols.websocket_fast_path import WebSocketFastPath
from server.transcription.errors import InvalidFrameError
from server.transcription.live_session import EndReason, LiveSession

MAX_FRAME_BYTES = 21 << 20  # 15 MiB of audio in base64
MAX_UNSPLIT_AUDIO_BYTES = 1 << 15  # more is appended in slices, between which other clients run

# Handles a text frame, and returns the audio in it: empty if the frame holds no audio.
TextHandler = Callable[[str], bytes]


class WebSocketReader:
    """The `MessageHandler` of the accepted `connection`, and the `InputReader` of `session`."""

    def __init__(
        self, connection: WebSocketFastPath, session: LiveSession, handle_text: TextHandler
    ) -> None:
        self._connection = connection
        self._session = session
        self._handle_text = handle_text

    # InputReader

    @property
    def has_unread_input(self) -> bool:
        return self._connection.has_unread_input

    async def run(self) -> None:
        await self._connection.read_messages(self)

    # MessageHandler

    def handle_message(self, message: bytes | str) -> Iterator[None] | None:
        audio = self._handle_text(message) if isinstance(message, str) else message
        if not self._session.validate_audio(audio):
            audio = b""
        if len(audio) > MAX_UNSPLIT_AUDIO_BYTES:
            return self._append_slices(audio)
        self._session.append_audio(audio)
        return None

    def is_full(self) -> bool:
        return self._session.sender.is_full

    async def wait_for_capacity(self) -> None:
        with self._session.audio_timeout.suspend():
            await self._session.sender.wait_for_capacity()
            await self._connection.wait_for_output_capacity()

    def on_writable_changed(self, is_writable: bool) -> None:
        self._session.reset_idle_timer()
        self._session.sender.set_paused(not is_writable)

    def on_invalid_frame(self, reason: str) -> None:
        self._session.end(EndReason.FAILED, InvalidFrameError(f"Invalid frame: {reason}."))

    def on_exception(self, error: Exception) -> None:
        self._session.fail(error)

    def on_disconnect(self) -> None:
        self._session.end(EndReason.DISCONNECTED)

    def _append_slices(self, audio: bytes) -> Iterator[None]:
        for audio_slice in self._session.split_audio(audio):
            self._session.append_audio(audio_slice)
            yield
