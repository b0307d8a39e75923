"""`dist-train selftest`: what a new user does, tried on the hardware at hand."""
