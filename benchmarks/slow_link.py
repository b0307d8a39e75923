"""Two workers against PyTorch DDP, on a link where the reduce takes as long as a backward pass.

python benchmarks/slow_link.py

It needs root, to throttle the loopback interface of a network namespace of its own.
"""

import math
import os
import subprocess
import sys

import arena
import numpy as np
from workloads import WORKLOADS, weight_shapes

UPDATES, BATCH = 3, 2048
# In a ring of two, each worker sends a gradient's worth, and loopback carries both directions.
BITS = 2 * 32 * sum(map(math.prod, weight_shapes(WORKLOADS["mlp"])))


def race(field):
    for contestant in field:
        contestant.rounds.clear()
    arena.take_turns(field, UPDATES, rounds=5)
    ours, *peers = field
    peer = min(peers, key=lambda each: each.median)
    ratios = np.quantile(np.divide(peer.rounds, ours.rounds), [0.5, 0, 1])
    return "{:.0f} | {:.0f} | {:.2f} ({:.2f}–{:.2f})".format(
        ours.median * 1e3, peer.median * 1e3, *ratios
    )


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    work = {"batch_size": BATCH, "micro_batches": 1, "updates": UPDATES}
    field = [arena.Contestant("our_workers", "mlp", workload=work)]
    field += [
        arena.Contestant("torch_ddp", "mlp", "torch", workload=work, bucket=megabytes)
        for megabytes in (1, 25)
    ]
    losses = [contestant.train(UPDATES)["loss"] for contestant in field]
    np.testing.assert_allclose(losses, losses[0], rtol=5e-3)
    print("| Link | dist_train, ms | DDP, ms | × ours |\n|---|---|---|---|")
    print(f"| Free | {race(field)} |", flush=True)
    backward = min(contestant.median for contestant in field) * 2 / 3
    rate = round(BITS / backward / 1e6)
    limit = f"tc qdisc add dev lo root tbf rate {rate}mbit burst 512kb latency 500ms"
    subprocess.run(limit.split(), check=True)
    print(f"| {rate} Mbit/s | {race(field)} |")
    for contestant in field:
        contestant.close()


if __name__ == "__main__":
    if sys.argv[1:] != ["--within"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__, "--within"])
    main()
