"""Rewrites of the backward pass that only pay on a CPU. None changes what is computed."""
