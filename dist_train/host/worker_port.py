"""Keeps the worker port of a one-host group off the network.

TensorFlow binds it on every interface whatever TF_CONFIG says, and it runs any graph that
it is sent, with no authentication.
"""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator

from dist_train.host import console, hardware


def _confine(port: int) -> bool:
    """Ties this process's listener on `port` to loopback. False if it has none yet."""
    for name in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(name))) as candidate:
                listens = candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if (
                    listens
                    and candidate.family != socket.AF_UNIX
                    and candidate.getsockname()[1] == port
                ):
                    candidate.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                    return True
        except OSError:
            continue
    return False


@contextlib.contextmanager
def loopback_only_if_possible() -> Iterator[None]:
    """Confines the port that TensorFlow opens in this block, if every worker is on loopback."""
    addresses = [address.rpartition(":") for address in hardware.worker_addresses()]
    local = all(
        host in ("localhost", "[::1]") or host.startswith("127.") for host, _, _ in addresses
    )
    if not local or sys.platform != "linux":
        yield
        return
    port = int(addresses[hardware.worker_index()][2])
    formed = threading.Event()

    def watch() -> None:
        # The block returns only when every worker has joined, which may be long after it opens.
        while not _confine(port):
            if formed.is_set():
                if not _confine(port):
                    console.warn(f"port {port} is open on every interface; see docs/workers.md")
                return
            formed.wait(0.005)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        formed.set()
        thread.join()
