"""Sweeps: many trials of one task, each with its own workdir."""
