"""Just enough of the Hugging Face hub, on loopback, for its real client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

REVISION = "0123456789" * 4


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> file name -> bytes
        self.requests = 0
        self.downloads = []
        self.cuts_transfers = False
        self.is_down = False
        self.limits = None  # the requests, such as "HEAD /org", that get a 429
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        hub.requests += 1
        if hub.is_down:
            return
        parts = path.removeprefix("/api/models").strip("/").split("/")
        repository, name = "/".join(parts[:2]), "/".join(parts[4:])
        files = hub.repositories.get(repository)
        if hub.limits and f"{self.command} {path}".startswith(hub.limits):
            self._reply(429, b"", {"RateLimit": '"api";r=0;t=240'})
        elif files is None:
            self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            siblings = [{"rfilename": each} for each in files]
            listing = {"id": repository, "sha": REVISION, "siblings": siblings}
            self._reply(200, json.dumps(listing).encode(), {})
        else:
            if self.command == "GET":
                hub.downloads.append(name)
            tag = hashlib.sha256(files[name]).hexdigest()
            headers = {"X-Repo-Commit": REVISION, "ETag": f'"{tag}"'}
            self._reply(200, files[name], headers, cut=hub.cuts_transfers)

    do_HEAD = do_GET

    def _reply(self, status, body, headers, cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass
