"""Cloud Storage's JSON API, as far as TensorFlow's `gs://` client uses it, with injected faults.

The client's hosts are fixed, so it is reached as an HTTPS proxy on loopback that forwards nothing.
Like the service, it has no folders, and can refuse a second write to an object within a second.
"""

import contextlib
import dataclasses
import http.server
import itertools
import json
import re
import socket
import ssl
import subprocess
import tempfile
import threading
import time
import urllib.parse

_HOSTS = "DNS:www.googleapis.com,DNS:storage.googleapis.com"


def is_isolated():
    """Whether this process has no network but loopback, as under `unshare --net`."""
    with open("/proc/net/route") as routes:
        return len(routes.readlines()) <= 1 and any(n == "lo" for _, n in socket.if_nameindex())


@dataclasses.dataclass
class Request:
    verb: str  # list, stat, read, write, copy, delete, or begin for an upload's first request.
    name: str  # With its bucket.
    size: int = 0

    def __str__(self):
        return f"{self.verb} {self.name}"


class Bucket:
    """The service's state. `fault(request)` may return an HTTP status to answer with instead."""

    def __init__(self):
        self.objects, self.requests = {}, []
        self.latency, self.limits_writes, self.fault = 0, False, lambda request: None
        self.environment = {}
        self._written, self._generation, self._uploads = {}, {}, {}
        self._numbers, self._lock = itertools.count(1), threading.Lock()

    def fail(self, pattern, status, times=10**9):
        left = itertools.count(times, -1)
        self.fault = lambda r: status if re.search(pattern, str(r)) and next(left) > 0 else None

    def answer(self, method, url, headers, body):
        """Returns a status, a body and headers."""
        request, act = self._route(method, url, headers, body)
        time.sleep(self.latency)
        self.requests.append(request)
        if status := self.fault(request):
            return status, {"error": {"code": status, "message": "injected"}}, {}
        with self._lock:
            return (*act(), {})[:3]

    def _route(self, method, url, headers, body):
        parts = urllib.parse.urlsplit(url)
        query, path = dict(urllib.parse.parse_qsl(parts.query)), parts.path

        def named(*pieces):
            return "/".join(map(urllib.parse.unquote, pieces))

        if path in self._uploads:
            name = self._uploads[path]
            if not body and headers.get("Content-Range", "").startswith("bytes */"):
                return Request("begin", name), lambda: (308, b"")  # Nothing has arrived yet.
            return Request("write", name, len(body)), lambda: self._write(name, body)
        if found := re.fullmatch("/upload/storage/v1/b/([^/]+)/o", path):
            name = f"{found[1]}/{query['name']}"
            if query["uploadType"] == "resumable":
                return Request("begin", name), lambda: self._begin(name)
            only_new = query.get("ifGenerationMatch") == "0"
            return Request("write", name, len(body)), lambda: self._write(name, body, only_new)
        if found := re.fullmatch("/storage/v1/b/(.+?)/o/(.+)/rewriteTo/b/(.+?)/o/(.+)", path):
            source, name = named(found[1], found[2]), named(found[3], found[4])
            return Request("copy", name), lambda: self._copy(source, name)
        if found := re.fullmatch("/storage/v1/b/([^/]+)/o/(.+)", path):
            name = named(*found.groups())
            if method == "DELETE":
                return Request("delete", name), lambda: self._delete(name)
            return Request("stat", name), lambda: self._stat(name)
        if found := re.fullmatch("/storage/v1/b/([^/]+)/o", path):
            prefix = f"{found[1]}/{query.get('prefix', '')}"
            return Request("list", prefix), lambda: self._list(prefix, query)
        if found := re.fullmatch("/storage/v1/b/([^/]+).*", path):
            return Request("stat", found[1]), lambda: (200, {"location": "US"})
        name = named(path[1:])
        return Request("read", name), lambda: self._read(name, headers["Range"])

    def _begin(self, name):
        session = f"/session/{next(self._numbers)}"
        self._uploads[session] = name
        return 200, b"", {"Location": f"https://www.googleapis.com{session}"}

    def _write(self, name, content, only_new=False):
        if only_new and name in self.objects:
            return 412, b""
        if self.limits_writes and time.monotonic() - self._written.get(name, -1) < 1:
            return 429, {"error": {"code": 429, "message": "object mutation rate exceeded"}}
        self.objects[name], self._written[name] = content, time.monotonic()
        self._generation[name] = next(self._numbers)
        return 200, {"done": True}

    def _copy(self, source, name):
        return self._write(name, self.objects[source]) if source in self.objects else (404, b"")

    def _delete(self, name):
        return (404, b"") if self.objects.pop(name, None) is None else (204, b"")

    def _stat(self, name):
        if name not in self.objects:
            return 404, b""
        facts = {"size": len(self.objects[name]), "generation": self._generation.get(name, 1)}
        return 200, {k: str(v) for k, v in facts.items()} | {"updated": "2026-01-01T00:00:00.000Z"}

    def _list(self, prefix, query):
        items, folders, skip = [], set(), prefix.index("/") + 1
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            first, slash, _ = name[len(prefix) :].partition("/")
            if slash and "delimiter" in query:
                folders.add((prefix + first + slash)[skip:])
            else:
                items.append({"name": name[skip:]})
        listed = {
            "items": items[: int(query.get("maxResults", 10**9))],
            "prefixes": sorted(folders),
        }
        return 200, {key: value for key, value in listed.items() if value}

    def _read(self, name, span):
        if name not in self.objects:
            return 404, b""
        first, last = map(int, span.removeprefix("bytes=").split("-"))
        content = self.objects[name][first : last + 1]
        return (206, content) if content else (416, b"")


@contextlib.contextmanager
def serving():
    """Yields a `Bucket`. A process with its `environment` sends all `gs://` requests to it."""
    assert is_isolated(), "the gs:// client must not run where it could reach a network"
    bucket, context = Bucket(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_CONNECT(self):
            self.send_response(200)
            self.end_headers()
            self.request = context.wrap_socket(self.connection, server_side=True)
            self.setup()
            self.close_connection = False

        def do_GET(self):
            status, body, headers = bucket.answer(
                self.command, self.path, self.headers, self.body()
            )
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_PUT = do_DELETE = do_GET

        def body(self):
            if self.headers.get("Transfer-Encoding") != "chunked":
                length = int(self.headers.get("Content-Length", 0))
                if len(content := self.rfile.read(length)) < length:
                    raise ConnectionError("An upload that is cut short makes no object.")
                return content
            chunks = []
            while not chunks or chunks[-1]:
                chunks.append(self.rfile.read(int(self.rfile.readline(), 16)))
                self.rfile.readline()
            return b"".join(chunks)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        def handle_error(self, *_):
            pass  # Clients are killed on purpose.

    with tempfile.TemporaryDirectory() as folder, Server(("127.0.0.1", 0), Handler) as server:
        certificate, key = f"{folder}/certificate.pem", f"{folder}/key.pem"
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=gcs"
        places = "-addext", f"subjectAltName={_HOSTS}", "-out", certificate, "-keyout", key
        subprocess.run(["openssl", *request.split(), *places], check=True, capture_output=True)
        context.load_cert_chain(certificate, key)
        bucket.environment = {
            "https_proxy": f"http://127.0.0.1:{server.server_port}",
            "no_proxy": "",
            "NO_PROXY": "",
            "CURL_CA_BUNDLE": certificate,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "NO_GCE_CHECK": "true",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield bucket
        finally:
            server.shutdown()
