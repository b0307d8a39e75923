"""Finds out whether a batch may be cut, from a step's graph and a trial on a few examples."""
