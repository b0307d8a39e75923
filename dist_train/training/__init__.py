"""Python's side of a run. Read controller.py first."""
