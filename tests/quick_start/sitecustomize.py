"""Sets up each of the tests' child processes. Python imports this module when it starts."""

import atexit
import gc

import fork_client
import long_run_graph

# This saves each process two seconds of garbage collection.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

long_run_graph.make_default()
fork_client.hand_over_if_possible()
