"""Times `resnet18` with batch norm's statistics from both replicas, against those from each.

python benchmarks/batch_norm.py
"""

import arena
import numpy as np
from workloads import WORKLOADS

if __name__ == "__main__":
    updates, choices = 2 * WORKLOADS["resnet18"].updates, ("synchronized", "local")
    pair = [arena.Contestant("ours", "resnet18", "hub", batch_norm=choice) for choice in choices]
    for own in pair:
        own.train(updates)
    arena.take_turns(pair, updates)
    for own in pair:
        own.close()
    ratios = np.quantile(np.divide(pair[0].rounds, pair[1].rounds), [0.5, 0.25, 0.75])
    print("{:.2f} ({:.2f}–{:.2f}) of the time with local statistics".format(*ratios))
