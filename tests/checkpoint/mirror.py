"""A local server that stands in for the publishers of weights."""

import contextlib
import hashlib
import http.server
import threading

import torch

from detkit.checkpoint.zoo import download
from detkit.checkpoint.zoo.published import PUBLISHED


class Mirror(http.server.ThreadingHTTPServer):
    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.requests, self.failure = {}, [], None
        self.closing, self._monkeypatch = threading.Event(), monkeypatch

    def publish(self, name, content):
        """Serve `content` under a real model zoo name, whose hash becomes that of `content`."""
        real = PUBLISHED[name]
        entry = real._replace(digest=hashlib.new(real.algorithm, content).hexdigest()[:8])
        self._monkeypatch.setitem(PUBLISHED, name, entry)
        self.files[f"/{entry.file_name}"] = content
        return entry


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content, failure = self.server.files.get(self.path), self.server.failure
        if failure == "silent":
            self.server.closing.wait()
            return
        if failure == "busy" and len(self.server.requests) < 3:
            self.send_error(503)
            return
        if content is None or failure == "missing":
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        wrong = {"truncated": content[:-9], "stalled": content[:-9], "changed": content[::-1]}
        self.wfile.write(wrong.get(failure, content))
        if failure == "stalled":
            self.server.closing.wait()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(monkeypatch, cache):
    with Mirror(monkeypatch) as mirror:
        monkeypatch.setenv(download.MIRROR, f"http://127.0.0.1:{mirror.server_port}/")
        monkeypatch.setattr(download, "_RETRY_SECONDS", (0, 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(torch.hub, "get_dir", lambda: str(cache))
        threading.Thread(target=mirror.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield mirror
        finally:
            mirror.closing.set()
            mirror.shutdown()
