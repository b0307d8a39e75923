"""Version 2 of the Cloud TPU API on loopback, as far as gcloud's TPU commands use it."""

import contextlib
import http.server
import json
import re
import threading
import urllib.parse

from processes import CLUSTER_PROGRAMS

from stand_ins import gcs

_PLACE = re.compile(r"/v2/(projects/[^/]+/locations/[^/]+)/(\w+)(?:/([^:]+))?(:\w+)?")
_HOST = {"ipAddress": "127.0.0.1", "port": 8470, "accessConfig": {"externalIp": "127.0.0.1"}}


class Zone:
    """The service's state.

    Attributes:
        errors: For a request such as `POST nodes`, the (status, name, message) to answer first.
        outcomes: For the same, the messages with which its operations fail first.
        queue: The states that queued resources take, one for each listing. The last one stays.
    """

    def __init__(self):
        self.nodes, self.queuedResources, self.operations = {}, {}, {}
        self.errors, self.outcomes, self.queue = {}, {}, ["ACTIVE"]
        self.requests, self.environment = [], {}

    def answer(self, method, url, body):
        parts = urllib.parse.urlsplit(url)
        if parts.path.startswith("/compute/"):
            return 200, {"name": "project", "commonInstanceMetadata": {}}
        parent, kind, member, verb = _PLACE.fullmatch(parts.path).groups()
        query, held = dict(urllib.parse.parse_qsl(parts.query)), getattr(self, kind)
        request, name = f"{method} {kind}{verb or ''}", f"{parent}/{kind}/{member}"
        self.requests.append(request)
        if self.errors.get(request):
            return _error(*self.errors[request].pop(0))
        if self.outcomes.get(request):
            return self._operation(
                parent, error={"code": 8, "message": self.outcomes[request].pop(0)}
            )
        if verb:  # The guest attributes, from which gcloud takes the host's key.
            items = [{"key": "ssh-ed25519", "value": "AAAAAAAA"}]
            return 200, {"guestAttributes": [{"queryValue": {"items": items}}]}
        if method == "POST":
            name = f"{parent}/{kind}/{query.get('nodeId') or query['queuedResourceId']}"
            queued = {"name": name, "state": {"state": "ACCEPTED"}}
            held[name] = body | (_ready(name) if kind == "nodes" else queued)
        elif not member:
            if kind == "queuedResources":
                self._advance(parent)
            return 200, {kind: [each for key, each in held.items() if key.startswith(parent)]}
        elif name not in held:
            return _error(404, "NOT_FOUND", f"Resource '{name}' was not found")
        elif method == "GET":
            return 200, held[name]
        elif method == "PATCH":
            held[name]["metadata"] = body["metadata"]
        else:
            return self._delete(parent, kind, name, query.get("force") == "True")
        return self._operation(parent, response={"name": name})

    def _advance(self, parent):
        for request in self.queuedResources.values():
            state = self.queue.pop(0) if self.queue[1:] else self.queue[0]
            request["state"] = {"state": state}
            (spec,) = request["tpu"]["nodeSpec"]
            if state == "ACTIVE":
                name = f"{parent}/nodes/{spec['nodeId']}"
                self.nodes.setdefault(name, spec["node"] | _ready(name))

    def _delete(self, parent, kind, name, force):
        if kind == "queuedResources":
            state = self.queuedResources[name]["state"]["state"]
            if state == "PROVISIONING" or (state == "ACTIVE" and not force):
                message = f"DeleteQueuedResource is not supported when state is {state}"
                return self._operation(parent, error={"code": 9, "message": message})
            self.nodes.pop(name.replace("/queuedResources/", "/nodes/"), None)
        del getattr(self, kind)[name]
        return self._operation(parent, response={})

    def _operation(self, parent, **result):
        name = f"{parent}/operations/{len(self.operations)}"
        self.operations[name] = {"name": name, "done": True, **result}
        return 200, {"name": name}


def _ready(name):
    return {"name": name, "id": "1", "state": "READY", "networkEndpoints": [_HOST]}


def _error(code, status, message):
    return code, {"error": {"code": code, "status": status, "message": message}}


@contextlib.contextmanager
def serving(home):
    """Yields a `Zone`. With its `environment`, the real gcloud talks to it and to nothing else."""
    assert gcs.is_isolated(), "gcloud must not run where it could reach a network"
    zone = Zone()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            status, answer = zone.answer(self.command, self.path, body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_PATCH = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "API_ENDPOINT_OVERRIDES_TPU": f"{address}/",
            "API_ENDPOINT_OVERRIDES_COMPUTE": f"{address}/compute/v1/",
            "AUTH_DISABLE_CREDENTIALS": "true",
            "CORE_CHECK_GCE_METADATA": "false",
            "COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
            "CORE_DISABLE_USAGE_REPORTING": "true",
            "CONFIG": str(home / "gcloud"),
            "PYTHON": str(CLUSTER_PROGRAMS / "python"),
        }
        zone.environment = {f"CLOUDSDK_{name}": value for name, value in settings.items()}
        zone.environment |= {"NO_GCE_CHECK": "true", "HOME": str(home), "no_proxy": "*"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield zone
        finally:
            server.shutdown()
