"""uvicorn's HTTP protocol, with limits on request heads and a correction for HTTP/2 upgrades.

uvicorn limits neither the size of a request head nor the time that a client takes to send it.

Java's HttpClient and `curl --http2` send `Upgrade: h2c` with an ordinary request, which a server
may ignore (RFC 9110, section 7.8). httptools stops parsing after the headers of such a request, and
uvicorn then discards its body.
"""

import asyncio
from http import HTTPStatus

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from server.frontend.idle_connections import IdleConnections
from server.protocols.openai.errors import ApiError, build_error_response

MAX_HEAD_BYTES = 32 << 10  # the request line and headers; also a chunk's size line, or trailers
MAX_HEADER_COUNT = 128  # including trailers
MAX_PIPELINED_REQUESTS = 16  # queued behind the request in progress
HEAD_TIMEOUT_SECONDS = 10
INVALID_REQUEST_MESSAGE = "Invalid HTTP request received."
HEAD_TOO_LARGE_MESSAGE = (
    f"The request line and headers, or the trailers, exceed {MAX_HEAD_BYTES >> 10} KiB "
    f"or {MAX_HEADER_COUNT} fields."
)

_idle_connections = IdleConnections()


class _TooManyHeadersError(Exception):
    """Stops the parser from a callback."""


class _PipelineFullError(Exception):
    """Stops the parser from a callback."""


class HttpProtocol(HttpToolsProtocol):
    """Enforces the limits above, and parses a request again without an unsupported `Upgrade`."""

    _head_bytes = 0  # parsed since the last complete head, body data or complete request
    _is_discarding_input = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        _idle_connections.add(transport, HEAD_TIMEOUT_SECONDS)
        _idle_connections.evict_oldest(len(self.connections))

    def connection_lost(self, exc: Exception | None) -> None:
        _idle_connections.discard(self.transport)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        unparsed = memoryview(data)
        while unparsed and not self._is_discarding_input:
            unparsed = self._parse_data(unparsed)

    def on_message_begin(self) -> None:
        if self.cycle and self.cycle.response_complete:  # the keep-alive period has ended
            _idle_connections.add(self.transport, HEAD_TIMEOUT_SECONDS)
        elif len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise _PipelineFullError
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADER_COUNT:
            raise _TooManyHeadersError
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if not self._has_ignored_upgrade():
            _idle_connections.discard(self.transport)
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self._has_ignored_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.timeout_keep_alive_task:
            # Any byte would cancel uvicorn's timer, such as one of the body of a rejected request.
            self._unset_keepalive_if_required()
            _idle_connections.add(self.transport, self.timeout_keep_alive)

    def handle_websocket_upgrade(self) -> None:
        self._is_discarding_input = True
        super().handle_websocket_upgrade()

    def _parse_data(self, data: memoryview) -> memoryview:
        """Feed the parser as much of `data` as a head may have. Return what remains to parse."""
        fed_bytes = min(len(data), MAX_HEAD_BYTES - self._head_bytes)
        self._head_bytes += fed_bytes
        try:
            self.parser.feed_data(data[:fed_bytes])
        except httptools.HttpParserError as error:
            self._handle_parser_error(error)
        except httptools.HttpParserUpgrade as upgrade:
            return self._handle_upgrade(data[upgrade.args[0] :])
        else:
            if self._head_bytes == MAX_HEAD_BYTES:
                self._reject(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, HEAD_TOO_LARGE_MESSAGE)
        return data[fed_bytes:]

    def _handle_parser_error(self, error: httptools.HttpParserError) -> None:
        match error.__context__:
            case _TooManyHeadersError():
                self._reject(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, HEAD_TOO_LARGE_MESSAGE)
            case _PipelineFullError():
                # The client sends the unanswered requests again (RFC 9112, section 9.3.2).
                self._is_discarding_input = True
                self.cycle.keep_alive = False
            case _:
                self.logger.warning(INVALID_REQUEST_MESSAGE)
                self._reject(HTTPStatus.BAD_REQUEST, INVALID_REQUEST_MESSAGE)

    def _reject(self, status: HTTPStatus, message: str) -> None:
        """Send an error response without the application, and close the connection."""
        response = build_error_response(ApiError(status, message))
        headers = [*response.raw_headers, (b"connection", b"close")]
        header_lines = [b"%b: %b\r\n" % header for header in headers]
        self.transport.write(b"".join([STATUS_LINE[status], *header_lines, b"\r\n", response.body]))
        self.transport.close()
        self._is_discarding_input = True

    def _handle_upgrade(self, data_after_head: memoryview) -> memoryview:
        """Switch to the websocket protocol, or return the bytes that must be parsed again."""
        if self._should_upgrade():
            self.handle_websocket_upgrade()
        elif self._has_ignored_upgrade():
            request_head = self._encode_head_without_upgrade()
            # After `Connection: close`, the old parser would accept no further request.
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn
            return memoryview(request_head + data_after_head)
        return memoryview(b"")

    def _has_ignored_upgrade(self) -> bool:
        return (
            self.parser.should_upgrade()
            and not self._should_upgrade()
            and any(name == b"upgrade" for name, _ in self.headers)  # CONNECT needs no header
        )

    def _encode_head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        request_line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
        header_lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([request_line, *header_lines, b"", b""])
