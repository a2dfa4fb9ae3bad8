"""A stand-in for the Hugging Face Hub, on a free loopback port."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def _commit(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
        name = next((each for each in self.server.repositories if each in parts[1:4:2]), "tiny")
        revisions = self.server.repositories[name]
        commits = {name: _commit(each) for each in revisions for name in (each, _commit(each))}
        files = {_commit(each): contents for each, contents in revisions.items()}
        match parts:
            case ["api", "models", "owner", repo, *rest] if repo == name and (
                commit := commits.get(["main", *rest][-1])
            ):
                siblings = [{"rfilename": name} for name in files[commit]]
                self._answer(200, json.dumps({"id": f"owner/{repo}", "sha": commit, "siblings": siblings}).encode())
            case ["owner", repo, "resolve", revision, *parts] if (
                repo == name and "/".join(parts) in files[commits[revision]]
            ):
                self.server.fetched.add("/".join(parts))
                self._answer(200, files[commits[revision]]["/".join(parts)], commits[revision])
            case _:
                self._answer(404, b"")

    do_HEAD = do_GET

    def _answer(self, status, body, commit=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": commit}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """Holds owner/tiny, whose `revisions` each map file names to bytes, and so each of the `others`.

    `fetched` are the names asked for.
    """

    def __init__(self, revisions, **others):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.fetched = {"tiny": revisions, **others}, set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
