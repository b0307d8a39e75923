"""Training with less memory on each device: sharded state, and recomputed activations."""
