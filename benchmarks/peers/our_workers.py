"""dist_train on two worker processes with a core each, joined over loopback."""

import contextlib
import json
import multiprocessing
import os
import socket

import workloads

PROCESSES = workloads.REPLICAS


def _worker(workload, addresses, index, settings):
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(max(1, os.cpu_count() // PROCESSES))
    from peers import ours

    return ours.build(workload, cpu_devices=1, **settings)


def _follow(workload, addresses, settings, orders):
    train = _worker(workload, addresses, 1, settings)
    with contextlib.suppress(EOFError):
        while True:
            train(orders.recv())


def build(workload, **settings):
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two)]
    theirs, orders = multiprocessing.Pipe(duplex=False)
    multiprocessing.get_context("fork").Process(
        target=_follow, args=(workload, addresses, settings, theirs), daemon=True
    ).start()
    own = _worker(workload, addresses, 0, settings)

    def train(updates):
        orders.send(updates)
        return own(updates)

    return train
