"""Runs a script's `evaluate` and `predict` on all of this process's devices.

Keras's own loop still runs, with its data adapters, its callbacks and its progress bar. Only the
work of its step moves: while Keras is at one batch, the other devices compute the next ones. Each
takes a whole batch, so a model that mixes its examples gets Keras's answer too.

Read calls.py, split_step.py and dealer.py, in that order.
"""
