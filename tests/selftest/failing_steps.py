"""Steps that end in each way that hardware could make them."""

import os
import time

from dist_train.selftest.driver import Wrong


def miscounts(config):
    raise Wrong(f"got 2, with {os.environ['SOME_TOKEN']}")


STEPS = {
    "devices": lambda config: f"{config.cpu_devices} replicas",
    "miscounts": miscounts,
    "dies": lambda config: os.abort(),
    "hangs": lambda config: time.sleep(600),
    "last": lambda config: "reached",
}
