"""uvicorn's websocket protocol, with a synchronous message path that bypasses ASGI.

Through ASGI, each frame costs a queue operation, a future, a task switch and two poller updates,
which is more than the rest of its handling. Only the opening handshake uses ASGI here.

A connection handles the input of one read for at most TIME_SLICE_SECONDS. If any remains, it stops
reading and takes turns with the other such connections. Together they get one time slice in each
iteration of the event loop, and at most half of the time, whatever their frames cost.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any, Protocol

from starlette.types import Scope
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import BINARY, CLOSE, PING, PONG, TEXT, CloseCode, Frame
from websockets.protocol import State

EXTENSION_NAME = "keel.fast_path"

TIME_SLICE_SECONDS = 0.001
MAX_TURN_GAP_SECONDS = 0.1  # a slice also seems long if the process was suspended during it
# The parser cannot be interrupted, so it gets less at a time from a client with very short frames.
PARSE_BYTES, SHORT_FRAME_PARSE_BYTES = 16 << 10, 1 << 10
MAX_FRAMES_PER_PARSE = 256
MAX_BLOCKED_OUTPUT_BYTES = 4 << 20  # written since the socket became full; then reading stops
WRITE_OVERHEAD_BYTES = 512  # the approximate memory of one queued write, besides its data
CLOSE_TIMEOUT_SECONDS = 5


class MessageHandler(Protocol):
    """Receives the messages of a connection. No synchronous method may block."""

    def handle_message(self, message: bytes | str) -> Iterator[None] | None:
        """Handle `message`, or return an iterator that handles it in short steps."""

    def is_full(self) -> bool:
        """Return whether the next message or step must wait."""

    async def wait_for_capacity(self) -> None:
        """Wait until `is_full` is false, and for the connection's `wait_for_output_capacity`."""

    def on_writable_changed(self, is_writable: bool) -> None:
        """The client has stopped or resumed reading its messages."""

    def on_invalid_frame(self, reason: str) -> None:
        """No message will follow. `send_text` works until `close`, which keeps the frame's code."""

    def on_exception(self, error: Exception) -> None:
        """Handling a message has raised `error`."""

    def on_disconnect(self) -> None: ...


class WebSocketFastPath(WebSocketsSansIOProtocol):
    """Exposes itself to the application as an ASGI extension. See `get_fast_path`.

    After the ASGI accept, the application uses only `read_messages`, `send_text` and `close`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._turn_lock: asyncio.Lock = self.app_state.setdefault(EXTENSION_NAME, asyncio.Lock())
        self._handler: MessageHandler | None = None
        # Unread input, oldest first.
        self._message_steps: Iterator[None] | None = None
        self._frames: deque[Frame] = deque()
        self._unparsed_data = b""
        self._parse_bytes = PARSE_BYTES
        self._fragments = bytearray()
        self._is_text_fragment = False
        self._is_reading_paused = asyncio.Event()
        self._blocked_output_bytes = 0
        self._has_invalid_frame = False  # if so, `conn` holds an unsent close frame
        self._is_closing = False
        self._is_disconnected = asyncio.Event()

    # For the application

    @property
    def has_unread_input(self) -> bool:
        return bool(self._message_steps or self._frames or self._unparsed_data)

    async def read_messages(self, handler: MessageHandler) -> None:
        """Pass messages to `handler` until cancelled. This task only runs for deferred input."""
        self._handler = handler
        if self._is_disconnected.is_set():
            handler.on_disconnect()
        try:
            await self._read_deferred_input()
        finally:
            self._handler = self._message_steps = None

    def send_text(self, payload: bytes) -> None:
        """Send UTF-8 `payload` as a text frame. It is queued if the socket is full."""
        if not self._is_closing:
            self._write_data(Frame(TEXT, payload).serialize(mask=False))

    async def wait_for_output_capacity(self) -> None:
        """Wait while more than MAX_BLOCKED_OUTPUT_BYTES are queued."""
        while self._blocked_output_bytes > MAX_BLOCKED_OUTPUT_BYTES:
            await self.writable.wait()

    async def close(self, code: int) -> None:
        """Send a close frame, and give the client CLOSE_TIMEOUT_SECONDS to read up to it.

        Input is discarded meanwhile. Closing a socket with unread input would reset it, and the
        client could then lose its last messages.
        """
        self._is_closing = self.close_sent = True
        self.stop_keepalive()
        if self.conn.state is State.OPEN:
            self.conn.send_close(code)
        self._write_control_frames()
        if self._has_invalid_frame and not self.transport.is_closing():
            self.transport.write_eof()  # the client's close frame could not be parsed
        self._blocked_output_bytes = 0
        reader = asyncio.create_task(self._read_deferred_input())
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_disconnected.wait(), CLOSE_TIMEOUT_SECONDS)
        finally:
            reader.cancel()
            self.transport.abort()  # `close` would wait forever for a client that never reads

    # For uvicorn and the transport

    async def run_asgi(self) -> None:
        self.scope["extensions"][EXTENSION_NAME] = {"protocol": self}
        try:
            await super().run_asgi()
        finally:
            del self.scope["extensions"][EXTENSION_NAME]  # break the reference cycle

    def data_received(self, data: bytes) -> None:
        if not self.handshake_initiated:
            super().data_received(data)
        elif not self._has_invalid_frame:
            self._unparsed_data += data
            if not ((self._handler or self._is_closing) and self._process_input()):
                self._is_reading_paused.set()
                self.transport.pause_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._handler:
            self._handler.on_writable_changed(False)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._blocked_output_bytes = 0
        if self._handler:
            self._handler.on_writable_changed(True)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._blocked_output_bytes = 0
        self._is_disconnected.set()
        if self._handler:
            self._handler.on_disconnect()

    # Input

    async def _read_deferred_input(self) -> None:
        while await self._is_reading_paused.wait():
            while self.has_unread_input:
                if self._handler and self._is_blocked():
                    await self._handler.wait_for_capacity()
                async with self._turn_lock:
                    start_time = perf_counter()
                    self._process_input()
                    await asyncio.sleep(min(perf_counter() - start_time, MAX_TURN_GAP_SECONDS))
            self._is_reading_paused.clear()
            if not self.transport.is_closing():
                self.transport.resume_reading()

    def _is_blocked(self) -> bool:
        return self._handler is not None and (
            self._blocked_output_bytes > MAX_BLOCKED_OUTPUT_BYTES or self._handler.is_full()
        )

    def _process_input(self) -> bool:
        """Handle input for one time slice. Return True if all of it took less than that."""
        deadline = perf_counter() + TIME_SLICE_SECONDS
        while not self._is_blocked():
            if self._unparsed_data and not (self._frames or self._message_steps):
                self._parse_frames()
            try:
                if self._message_steps:
                    if next(self._message_steps, self) is self:
                        self._message_steps = None
                elif self._frames:
                    self._handle_frame(self._frames.popleft())
            except Exception as error:  # the event loop would abort the socket without a message
                self._message_steps = None
                if self._handler:
                    self._handler.on_exception(error)
            is_within_slice = perf_counter() < deadline
            if not (self._message_steps or self._frames or self._unparsed_data):
                if self.conn.parser_exc:
                    self._reject_input()
                return is_within_slice
            if not is_within_slice:
                break
        return False

    def _parse_frames(self) -> None:
        data, size = self._unparsed_data, self._parse_bytes
        self.conn.receive_data(data[:size])
        self._unparsed_data = b"" if self.conn.parser_exc else data[size:]
        self._frames += self.conn.events_received()  # type: ignore[arg-type]
        if len(self._frames) > MAX_FRAMES_PER_PARSE:
            self._parse_bytes = SHORT_FRAME_PARSE_BYTES

    def _handle_frame(self, frame: Frame) -> None:
        opcode = frame.opcode
        if frame.fin and (opcode is BINARY or opcode is TEXT):
            self._handle_message(frame.data, is_text=opcode is TEXT)
        elif opcode is PING:
            if not self.conn.parser_exc:  # the parser has queued the pong
                self._write_control_frames()
        elif opcode is PONG:
            self.handle_pong(frame)
        elif opcode is CLOSE:
            self._handle_close_frame()
        else:
            self._handle_fragment(frame)

    def _handle_fragment(self, frame: Frame) -> None:
        if frame.opcode in (BINARY, TEXT):
            self._is_text_fragment = frame.opcode is TEXT
        self._fragments += frame.data
        if frame.fin:
            data, self._fragments = self._fragments, bytearray()
            self._handle_message(data, is_text=self._is_text_fragment)

    def _handle_message(self, data: bytes | bytearray | memoryview, is_text: bool) -> None:
        if not self._handler:
            return
        try:
            message = str(data, "utf-8") if is_text else bytes(data)
        except UnicodeDecodeError:
            self.conn.fail(CloseCode.INVALID_DATA, "a text frame is not UTF-8")
            self._reject_input()
        else:
            self._message_steps = self._handler.handle_message(message)

    def _handle_close_frame(self) -> None:
        self._write_control_frames()
        self._is_closing = self.close_sent = True
        self.transport.close()
        if self._handler:
            self._handler.on_disconnect()

    def _reject_input(self) -> None:
        """Discard all further input, because `conn` has failed."""
        self._has_invalid_frame = self.close_sent = True
        self._unparsed_data = b""
        self._frames.clear()
        if self._handler and self.conn.close_sent:
            self._handler.on_invalid_frame(self.conn.close_sent.reason)

    # Output

    def _write_control_frames(self) -> None:
        if data := b"".join(self.conn.data_to_send()):
            self._write_data(data)

    def _write_data(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)
            if not self.writable.is_set():
                self._blocked_output_bytes += len(data) + WRITE_OVERHEAD_BYTES


def get_fast_path(scope: Scope) -> WebSocketFastPath:
    """Return the protocol instance that serves the websocket of `scope`."""
    return scope["extensions"][EXTENSION_NAME]["protocol"]
