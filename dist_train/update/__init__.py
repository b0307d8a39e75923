"""One update: accumulate on each replica, reduce once, apply once. Read step.py first."""
