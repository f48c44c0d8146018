"""As much of the hub's HTTP interface as its client uses to download, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.gated, self.is_down = {}, set(), False
        self.requests, self.downloads = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repository, files, branch="main"):
        """Each file is bytes or a path. Returns the commit."""
        files = {name: each if isinstance(each, bytes) else each.read_bytes() for name, each in files.items()}
        commit = _hash(repr([(name, _hash(content)) for name, content in files.items()]).encode())
        self.revisions.setdefault(repository, {}).update(dict.fromkeys([branch, commit], (commit, files)))
        return commit


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        parts = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if hub.is_down or not parts:
            return self._answer(503 if hub.is_down else 404)
        repository, action, revision, name = map(unquote, parts.groups(""))
        if repository not in hub.revisions:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in hub.revisions[repository]:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repository][revision or "main"]
        if action == "resolve":
            return self._send_file(repository, commit, name, files.get(name))
        tree = [{"type": "file", "path": name, "size": len(each), "oid": _hash(each)} for name, each in files.items()]
        info = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self._answer(200, {}, json.dumps(tree if action == "tree" else info).encode())

    do_HEAD = do_GET

    def _send_file(self, repository, commit, name, content):
        if repository in self.server.gated and self.headers["Authorization"] != "Bearer granted":
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if content is None:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_hash(content)}"'}
        if last := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return self._answer(206 if content else 416, headers, content[: int(last[1]) + 1])
        if self.command == "GET":
            self.server.downloads.append(name)
        self._answer(200, headers, content)

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
