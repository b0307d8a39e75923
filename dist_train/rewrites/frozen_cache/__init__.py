"""Keeps the outputs of a frozen first part of the model. rewrite.py is the entry."""
