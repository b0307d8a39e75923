"""Times ten epochs on a MobileNetV2 that is frozen up to its head, or up to its layer 100.

python benchmarks/transfer_learning.py [mobilenet-head] [mobilenet-top]

The time includes building, tracing and a validation after each epoch. Every contestant starts from
the same weights, and takes the same batches.
"""

import sys

import arena
import numpy as np
from workloads import first_weights

SIDE, EPOCHS, EXAMPLES, VALIDATED, LEARNING_RATE = 160, 10, 2000, 808, 1e-5
FIRST_TUNED = 100  # Keras's number for the layer.
CONTESTANTS = {
    "dist_train": ("keras_transfer", None, {"ours": True}),
    "Keras fit": ("keras_transfer", None, {}),
    "PyTorch": ("torch_transfer", "torch", {}),
}


def data():
    """Returns images and labels, to train on and to validate on."""
    random = np.random.default_rng(0)
    x = random.random((EXAMPLES + VALIDATED, SIDE, SIDE, 3), "float32")
    y = np.arange(len(x), dtype="int32") % 2
    x += np.float32(y[:, None, None, None] - 1)
    return (x[:EXAMPLES], y[:EXAMPLES]), (x[EXAMPLES:], y[EXAMPLES:])


def kernels(shapes):
    """Draws the convolutions' kernels, in Keras's layout, and last the head's."""
    drawn = first_weights(shapes)
    return [k * np.sqrt(k.shape[2], dtype="float32") if k.shape[3:] == (1,) else k for k in drawn]


if __name__ == "__main__":
    for name in sys.argv[1:] or ("mobilenet-head", "mobilenet-top"):
        results = {}
        for title, (peer, environment, options) in CONTESTANTS.items():
            contestant = arena.Contestant(peer, name, environment, **options)
            result = results[title] = contestant.train(EPOCHS)
            contestant.close()
            ratio = result["seconds"] / results["dist_train"]["seconds"]
            cells = name, title, f"{result['seconds']:.0f}", f"{ratio:.1f}", f"{result['loss']:.4f}"
            print(f"| {' | '.join(cells)} |", flush=True)
