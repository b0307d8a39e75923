"""Devices and workers: the strategy, and what each kind of device needs from the loop."""
