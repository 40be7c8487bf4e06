"""A Hugging Face Hub on loopback, whose one repository has the same files in every revision."""

import contextlib
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

REPO_ID = "owner/model"


class MockHub(ThreadingHTTPServer):
    """`files` maps names to bytes. The branch `main` points to `latest_revision`."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.files = files
        self.latest_revision = "1" * 40
        self.url = f"http://127.0.0.1:{self.server_port}"


@contextlib.contextmanager
def run_mock_hub(files):
    with MockHub(files) as hub:
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        self.wfile.write(self._send_headers())

    def log_message(self, *_):
        pass

    def _send_headers(self):
        """Send the headers of the response, and return its body."""
        pinned = re.search("[0-9a-f]{40}", self.path)
        revision = pinned[0] if pinned else self.server.latest_revision
        body = self._get_body(revision)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", revision)
        self.end_headers()
        return body

    def _get_body(self, revision):
        files = self.server.files
        if "/resolve/" in self.path:
            return files[self.path.rpartition("/")[2]]
        if "/tree/" in self.path:
            entries = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            return json.dumps(entries).encode()
        siblings = [{"rfilename": name} for name in files]
        return json.dumps({"id": REPO_ID, "sha": revision, "siblings": siblings}).encode()
