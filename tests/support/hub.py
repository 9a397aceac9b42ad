"""A small stand-in for the Hugging Face hub: it serves folders, honours Range, and counts what it sends."""

import hashlib
import re
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, repositories, host="127.0.0.1"):
        """`repositories` maps owner/repo to a folder. Each revision's name gives its own commit."""
        super().__init__((host, 0), _Handler)
        self.repositories = {name: Path(folder) for name, folder in repositories.items()}
        self.url = f"http://{host}:{self.server_address[1]}"
        self.bytes_sent = 0
        self.requests = []
        self.token = None
        self.honours_range = True
        self.cuts = 0  # how many of the next large answers end halfway
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up, which is no error."""


def commit_of(revision):
    return revision if re.fullmatch("[0-9a-f]{40}", revision) else hashlib.sha1(revision.encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        hub = self.server
        repository, revision, file = re.fullmatch("/(.+)/resolve/([^/]+)/([^/]+)", self.path).groups()
        hub.requests.append((revision, file))
        if repository not in hub.repositories or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self._begin(401, 0)
        path = hub.repositories[repository] / unquote(file)
        if not path.is_file():
            return self._begin(404, 0)
        start, end, status = 0, path.stat().st_size, 200
        if hub.honours_range and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            start, end, status = int(asked[1]), min(int(asked[2]) + 1, end), 206
            if start >= end:
                return self._begin(416, 0)
        self._begin(status, end - start, commit_of(revision))
        if hub.cuts and end - start > 20_000:
            hub.cuts, end, self.close_connection = hub.cuts - 1, (start + end) // 2, True
        with path.open("rb") as handle, suppress(ConnectionError):
            sent = self.connection.sendfile(handle, start, end - start)
            with hub.lock:
                hub.bytes_sent += sent
        return None

    def _begin(self, status, length, commit=""):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()

    def log_message(self, *_):
        """Quiet."""


if __name__ == "__main__":  # HOST NAME=FOLDER...; it prints its URL and serves until standard input closes
    with Hub(dict(item.split("=", 1) for item in sys.argv[2:]), sys.argv[1]) as running:
        print(running.url, flush=True)
        sys.stdin.read()
