"""The compiled side of a run. Read loop.py first."""
