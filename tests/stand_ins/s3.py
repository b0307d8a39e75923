"""A real S3 server, MinIO, behind a proxy on loopback that can inject faults."""

import contextlib
import http.client
import http.server
import os
import subprocess
import tempfile
import threading
import urllib.parse

import s3fs
from processes import CLUSTER_PROGRAMS, free_ports, wait_for

from stand_ins import gcs

USER, PASSWORD = "tester", "for-these-tests-only"
MINIO = CLUSTER_PROGRAMS / "minio"
_CODES = {403: "AccessDenied", 429: "SlowDown", 503: "ServiceUnavailable"}


class Bucket:
    """The bucket `bkt`. It has the interface of the Cloud Storage emulator's."""

    fail = gcs.Bucket.fail

    def __init__(self, port):
        self.url, self.requests, self.fault = f"http://127.0.0.1:{port}", [], lambda request: None
        options = {"use_listings_cache": False, "skip_instance_cache": True}
        self.store = s3fs.S3FileSystem(key=USER, secret=PASSWORD, endpoint_url=self.url, **options)
        self.store.mkdir("bkt")
        self.environment = {
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def objects(self):
        return {name: self.store.cat_file(name) for name in self.store.find("bkt")}


def _request(method, url, size):
    parts = urllib.parse.urlsplit(url)
    query, name = dict(urllib.parse.parse_qsl(parts.query)), urllib.parse.unquote(parts.path[1:])
    if "list-type" in query:
        return gcs.Request("list", f"{name}/{query.get('prefix', '')}")
    verb = {"GET": "read", "HEAD": "stat", "DELETE": "delete"}.get(method, "write")
    return gcs.Request(verb, name, size)


def _is_up(port):
    with contextlib.suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def serving():
    """Yields a `Bucket`. A process with its `environment` sends `s3://` requests to the proxy."""
    assert gcs.is_isolated(), "an S3 client must not run where it could reach a network"
    (port,) = free_ports(1)

    class Proxy(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            bucket.requests.append(request := _request(self.command, self.path, len(body)))
            if status := bucket.fault(request):
                answer = f"<Error><Code>{_CODES[status]}</Code><Message>injected</Message></Error>"
                headers, answer = [("Content-Length", len(answer))], answer.encode()
            else:
                upstream = http.client.HTTPConnection("127.0.0.1", port)
                upstream.request(self.command, self.path, body, dict(self.headers))
                with contextlib.closing(upstream), upstream.getresponse() as response:
                    status, answer = response.status, response.read()
                    headers = [h for h in response.getheaders() if h[0] != "Transfer-Encoding"]
                    headers += [("Content-Length", len(answer))] if response.chunked else []
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else answer)

        do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        command = [MINIO, "server", "--quiet", f"--address=127.0.0.1:{port}", f"{folder}/data"]
        environment = os.environ | settings | {"HOME": folder}
        server = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        stack.enter_context(server)
        stack.callback(server.kill)
        wait_for(lambda: _is_up(port), 60)
        bucket = Bucket(port)
        proxy = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy))
        proxy.handle_error = lambda *_: None  # A killed client resets its connection.
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        stack.callback(proxy.shutdown)
        bucket.environment["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{proxy.server_port}"
        yield bucket
