"""A front end's connection to one engine, multiplexed into one channel for each request."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
import zmq
import zmq.asyncio

from models.types import ModelInfo
from server.ipc import messages
from server.ipc.errors import EngineUnavailableError, make_engine_error

logger = logging.getLogger(__name__)

# A ZeroMQ message costs the engine more than the audio of one stream in it, so these message types
# wait up to BATCH_DELAY_SECONDS for a batch. Any other type flushes the batch immediately.
BATCHABLE_MESSAGES = (messages.Audio, messages.LatencyReport, messages.CreditRequest)
BATCH_DELAY_SECONDS = 0.004
# Bounds the file audio in an engine, at up to 960 kB for each chunk.
MIN_CHUNKS_PER_FILE = 2
MAX_UNANSWERED_CHUNKS = 128  # above this, a file may have only MIN_CHUNKS_PER_FILE
NO_CHANNEL_ID = 0  # for messages that concern the whole connection
ENGINE_LOADING_MESSAGE = "The engine is loading. Try again shortly."
ENGINE_LOST_MESSAGE = "The engine stopped and is being restarted."


class Channel:
    """The messages of one request. Replies are queued for `receive` until a handler is set."""

    def __init__(self, client: "EngineClient", channel_id: int) -> None:
        self.client = client
        self.id = channel_id
        self._replies: asyncio.Queue[messages.Reply] = asyncio.Queue()
        self.handle_reply: Callable[[messages.Reply], None] = self._enqueue_reply

    def get_prefetch_limit(self, model_name: str) -> int:
        """Return how many chunks this channel's file may have in flight now."""
        limit = self.client.prefetch_limits[model_name]
        is_full = self.client.unanswered_chunk_counts.total() >= MAX_UNANSWERED_CHUNKS
        return min(limit, MIN_CHUNKS_PER_FILE) if is_full else limit

    def send_chunk(self, chunk: messages.FileChunk) -> None:
        self.client.unanswered_chunk_counts[self.id] += 1
        self.client.send(chunk)

    def set_reply_handler(self, handler: Callable[[messages.Reply], None]) -> None:
        """Pass queued and later replies to `handler` synchronously, without a task switch."""
        self.handle_reply = handler
        while not self._replies.empty():
            handler(self._replies.get_nowait())

    async def receive(self) -> messages.Reply:
        """Return the next reply, or raise `EngineError` if the channel has failed."""
        reply = await self._replies.get()
        if isinstance(reply, messages.ChannelError):
            raise make_engine_error(reply)
        return reply

    def _enqueue_reply(self, reply: messages.Reply) -> None:
        # Counted on arrival, so that a client that does not read holds none of the shared limit.
        if isinstance(reply, messages.Completed) and self.id in self.client.unanswered_chunk_counts:
            self.client.unanswered_chunk_counts[self.id] -= 1
        self._replies.put_nowait(reply)


class EngineClient:
    """Batches requests to the engine at `address`, and routes its replies to their channels.

    `identity` names this front end to the engine, and stays the same across restarts.
    """

    def __init__(self, address: str, identity: str) -> None:
        self.ready = asyncio.Event()
        self.prefetch_limits: dict[str, int] = {}  # model name -> chunks in flight for each file
        self.unanswered_chunk_counts: Counter[int] = Counter()  # by channel id
        self.unreported_latencies: list[float] = []  # seconds; sent after each batch of replies
        self._address = address
        self._identity = identity
        self._models: list[ModelInfo] = []
        self._channels: dict[int, Channel] = {}
        self._channel_ids = itertools.count(NO_CHANNEL_ID + 1)
        self._outbox: list[messages.Request] = []
        self._flush_timer: asyncio.Handle | None = None
        self._socket: zmq.Socket | None = None
        self._decode = msgspec.msgpack.Decoder(list[messages.Reply]).decode
        self._encode = msgspec.msgpack.Encoder().encode

    def check_ready(self) -> None:
        """Raise `EngineUnavailableError` unless the engine has answered the handshake."""
        if not self.ready.is_set():
            raise EngineUnavailableError(ENGINE_LOADING_MESSAGE)

    def get_models(self) -> list[ModelInfo]:
        """Return the engine's models, the default first. The engine must be ready."""
        self.check_ready()
        return self._models

    @contextlib.contextmanager
    def open_channel(self) -> Iterator[Channel]:
        """Yield a new channel. On exit, the engine releases everything that the channel holds."""
        self.check_ready()
        channel = Channel(self, next(self._channel_ids))
        self._channels[channel.id] = channel
        try:
            yield channel
        finally:
            del self._channels[channel.id], self.unanswered_chunk_counts[channel.id]
            self.send(messages.Close(channel.id))

    def send(self, message: messages.Request) -> None:
        """Send `message` without blocking. Messages reach the engine in order."""
        self._outbox.append(message)
        if not isinstance(message, BATCHABLE_MESSAGES):
            self._flush_outbox()
        elif self._flush_timer is None:
            loop = asyncio.get_running_loop()
            self._flush_timer = loop.call_later(BATCH_DELAY_SECONDS, self._flush_outbox)

    async def run(self) -> None:
        """Stay connected until cancelled. When the engine exits, fail every open channel."""
        context = zmq.asyncio.Context()
        while True:
            # A new socket for each engine process, so that none receives its predecessor's queue.
            with context.socket(zmq.DEALER) as socket:
                socket.identity = self._identity.encode()
                socket.hwm = socket.linger = 0
                with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
                    socket.connect(self._address)
                    await self._run_connection(socket, monitor)
                    socket.disable_monitor()
            self.ready.clear()
            for channel_id in self._channels:
                self._fail_channel(
                    messages.ChannelError(channel_id, ENGINE_LOST_MESSAGE, is_retryable=True)
                )

    async def _run_connection(
        self, socket: zmq.asyncio.Socket, monitor: zmq.asyncio.Socket
    ) -> None:
        """Send the handshake, then receive replies until `monitor` reports a disconnect."""
        self._socket, self._outbox = socket, []
        self.send(messages.Handshake(NO_CHANNEL_ID))
        async with asyncio.TaskGroup() as task_group:
            receiver = task_group.create_task(self._receive_replies(socket))
            await monitor.recv_multipart()
            receiver.cancel()
        self._socket = None

    async def _receive_replies(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            for reply in self._decode(await socket.recv()):
                if channel := self._channels.get(reply.channel_id):
                    try:
                        channel.handle_reply(reply)
                    except Exception:
                        logger.exception("Cannot handle a %s reply", type(reply).__name__)
                        self._fail_channel(messages.ChannelError(channel.id))
                elif isinstance(reply, messages.Ready):
                    self._models, self.prefetch_limits = reply.models, reply.prefetch_limits
                    self.ready.set()
            if self.unreported_latencies:
                self.send(messages.LatencyReport(NO_CHANNEL_ID, self.unreported_latencies))
                self.unreported_latencies = []

    def _flush_outbox(self) -> None:
        if self._flush_timer:
            self._flush_timer.cancel()
            self._flush_timer = None
        batch, self._outbox = self._outbox, []
        if batch and self._socket:
            try:
                payload = self._encode(batch)
            except Exception:
                payload = None
            self._socket.send(payload or self._encode(self._reject_unencodable(batch)))

    def _reject_unencodable(self, batch: list[messages.Request]) -> list[messages.Request]:
        """Fail the channel of each message that cannot be encoded, and return the others."""
        encodable = []
        for message in batch:
            try:
                self._encode(message)
            except Exception:
                logger.exception("Cannot encode a %s request", type(message).__name__)
                self._fail_channel(messages.ChannelError(message.channel_id))
            else:
                encodable.append(message)
        return encodable

    def _fail_channel(self, error: messages.ChannelError) -> None:
        if channel := self._channels.get(error.channel_id):
            try:
                channel.handle_reply(error)
            except Exception:  # propagating would stop the replies of every other channel
                logger.exception("Cannot report an error to channel %d", channel.id)
