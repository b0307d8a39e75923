"""Computes only the positions of a sequence that can reach a result. rewrite.py is the entry."""
