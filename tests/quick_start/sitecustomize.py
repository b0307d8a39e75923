"""Saves each of the tests' child processes two seconds of garbage collection."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
