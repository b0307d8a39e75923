"""The three stages of an update: accumulate on each replica, reduce once, apply once."""
