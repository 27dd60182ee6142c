"""A Hugging Face Hub on loopback, which can be told to misbehave."""

import contextlib
import hashlib
import http.server
import threading

COMMIT = "c" * 40
TOKEN = "secret"


def etag(name, data):
    """Weights are named by their SHA-256, and other files by their id in Git."""
    if name.endswith(".safetensors"):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Request(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        parts = self.path.split("?")[0].split("/", 5)
        self.repository = "/".join(parts[1:3])
        self.revision = parts[4]
        self.name = parts[5]
        self.server.requests.append(self)
        with contextlib.suppress(ConnectionError):
            self.server.answer(self)

    do_GET = do_HEAD

    def reply(self, status, headers=None, body=b"", length=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("content-length", len(body) if length is None else length)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            self.wfile.write(body)

    def serve(self, alter=lambda body: body):
        """Answers as the Hub does, except that the body passes through `alter`."""
        path = self.server.folder / self.name
        if self.headers["authorization"] != self.server.authorization:
            return self.reply(401, {"x-error-message": "Invalid credentials"})
        if self.repository != "someone/model":
            return self.reply(404, {"x-error-code": "RepoNotFound"})
        if self.revision not in ("main", "refs%2Fpr%2F1", COMMIT):
            return self.reply(404, {"x-error-code": "RevisionNotFound"})
        if not path.exists():
            return self.reply(404, {"x-error-code": "EntryNotFound", "x-repo-commit": COMMIT})
        data = path.read_bytes()
        headers = {"x-repo-commit": COMMIT, "etag": f'"{etag(self.name, data)}"'}
        if "range" not in self.headers:
            return self.reply(200, headers, alter(data), len(data))
        first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
        body = data[first : last + 1]
        headers["content-range"] = f"bytes {first}-{first + len(body) - 1}/{len(data)}"
        return self.reply(206, headers, alter(body), len(body))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(folder):
    """Serves a folder as `someone/model`. Replace the server's `answer` to make it misbehave."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        server.folder = folder
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.authorization = f"Bearer {TOKEN}"
        server.answer = Request.serve
        server.requests = []
        server.sent = 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
