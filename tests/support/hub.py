"""An imitation of the Hugging Face hub on loopback, whose repositories are folders."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_COMMIT = "c" * 40


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if match := re.fullmatch(r"/(\w+/[^/]+)/resolve/[^/]+/(.+)", path):
            self._send_file(self.server.root / match[1] / match[2])
        elif match := re.match(r"/api/models/(\w+/[^/]+)(/tree/)?", path):
            folder = self.server.root / match[1]
            files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
            siblings = [{"rfilename": name} for name in files]
            tree = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": _digest(file)}
                for name, file in files.items()
            ]
            answer = tree if match[2] else {"id": match[1], "sha": _COMMIT, "siblings": siblings}
            self._answer(200, json.dumps(answer).encode())
        else:
            self._answer(404, b"")

    def do_HEAD(self):
        self.do_GET()

    def _send_file(self, file):
        if not file.is_file():
            self._answer(404, b"", {"X-Error-Code": "EntryNotFound"})
            return
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self._answer(206, file.read_bytes()[int(asked[1]) : int(asked[2]) + 1])
            return
        if self.command == "GET":
            self.server.downloaded.append(file.name)
        self._answer(200, file.read_bytes(), {"ETag": _digest(file)})

    def _answer(self, status, body, headers=()):
        self.send_response(status)
        always = {"Content-Length": len(body), "X-Repo-Commit": _COMMIT}
        for name, value in (always | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@contextlib.contextmanager
def imitation_hub(root):
    """Yields the variables that lead a new process there, and the files that it downloads whole."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.root, server.downloaded = root, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield {"HF_ENDPOINT": url, "HF_HOME": str(root / ".cache")}, server.downloaded
        finally:
            server.shutdown()
