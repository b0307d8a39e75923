"""Waits for a group's workers to start, which TensorFlow would do silently and for ever."""

import concurrent.futures
import contextlib
import os
import socket
import time

from dist_train.errors import Error
from dist_train.host import console, hardware, signals, worker_port

SECONDS_VARIABLE = "DIST_TRAIN_GROUP_SECONDS"
_QUIET_SECONDS = 10.0  # Workers that are started together may still come up this far apart.


def meet() -> None:
    """Returns once every worker is up, with this one's port closed to all other hosts.

    A worker is up if its port takes a connection. Until TensorFlow has the port, we do that.

    Raises:
        Interrupted: If a signal has asked the run to stop, and the others do not come.
    """
    addresses = [_split(address) for address in hardware.worker_addresses()]
    port, limit = addresses[hardware.worker_index()][1], float(os.getenv(SECONDS_VARIABLE, "1800"))
    began, told = time.monotonic(), 0.0
    with worker_port.listener(port) as listener, concurrent.futures.ThreadPoolExecutor(32) as pool:
        listener.setblocking(False)
        while not all(found := list(pool.map(_if_up, addresses, [listener] * len(addresses)))):
            waited = time.monotonic() - began
            missing = ", ".join(
                f"worker {n} at {hardware.worker_addresses()[n]}"
                for n, members in enumerate(found)
                if not members
            )
            if waited > limit:
                raise Error(
                    f"The group has not formed in {limit:g} s, for lack of {missing}. Start every "
                    f"worker in TF_CONFIG within reach of the others, or raise {SECONDS_VARIABLE}."
                )
            if waited > _QUIET_SECONDS:
                signals.raise_if_asked_to_stop()
            if waited > max(_QUIET_SECONDS, 4 * told):
                console.say(f"Waiting for {missing}.")
                told = waited
            time.sleep(0.1)
    worker_port.close_to_strangers(port, (member for members in found for member in members))


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _if_up(address: tuple[str, int], listener: socket.socket) -> list[str]:
    """Returns the IP addresses of a worker's host, or none if the worker is not up."""
    with contextlib.suppress(OSError):  # The others' calls must not fill our queue.
        while True:
            listener.accept()[0].close()
    try:
        socket.create_connection(address, timeout=2).close()
        return [str(each[4][0]) for each in socket.getaddrinfo(*address, type=socket.SOCK_STREAM)]
    except OSError:
        return []
