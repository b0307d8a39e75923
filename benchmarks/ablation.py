"""Times an update without each rewrite for CPUs, against the same update with it.

python benchmarks/ablation.py [REWRITE ...]
"""

import sys

import arena
import numpy as np
from workloads import WORKLOADS

# For each rewrite, a workload to which it applies.
APPLIES_TO = {"flat_products": "transformer", "deferred_matmuls": "mlp", "unfused_bias": "cnn"}
APPLIES_TO |= {"small_map_gradients": "resnet18", "live_positions": "lora-instruct"}
APPLIES_TO |= {"factored_lora": "lora"}

if __name__ == "__main__":
    for rewrite in sys.argv[1:] or APPLIES_TO:
        name = APPLIES_TO[rewrite]
        pair = [
            arena.Contestant(
                "ours",
                name,
                WORKLOADS[name].environment,
                jit_compile=False,
                disable_rewrites=disabled,
            )
            for disabled in (rewrite, None)
        ]
        for own in pair:
            own.train(WORKLOADS[name].updates)
        rounds = 3 if WORKLOADS[name].is_real else arena.ROUNDS
        arena.take_turns(pair, WORKLOADS[name].epochs * WORKLOADS[name].updates, rounds)
        for own in pair:
            own.close()
        ratios = np.quantile(np.divide(pair[0].rounds, pair[1].rounds), [0.5, 0.25, 0.75])
        print(
            "{} takes {:.2f} ({:.2f}–{:.2f}) times as long without {}".format(
                name, *ratios, rewrite
            )
        )
