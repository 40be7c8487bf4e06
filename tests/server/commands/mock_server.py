"""An HTTP server on loopback that returns a fixed sequence of responses."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class MockResponse(NamedTuple):
    status: int
    payload: object  # sent as JSON


class RecordedRequest(NamedTuple):
    method: str
    authorization: str | None
    body: bytes


def make_error_response(status, code):
    error = {"message": f"Mock error {code}.", "code": code, "param": None}
    return MockResponse(status, {"error": error})


@contextlib.contextmanager
def run_mock_server(*responses):
    """Yield a server with `url` and `requests` that sends `responses` in order, repeating the last.

    A response is a MockResponse, a function that returns one, or None to close the connection.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            response = responses[min(len(server.requests), len(responses) - 1)]
            server.requests.append(
                RecordedRequest(self.command, self.headers["Authorization"], body)
            )
            self.close_connection = True
            if callable(response):
                response = response()
            if response:
                self.send_response_only(response.status)
                self.end_headers()
                self.wfile.write(json.dumps(response.payload).encode())

        do_GET = do_POST = handle_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server
        finally:
            server.shutdown()
