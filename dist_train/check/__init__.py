"""`dist-train check`: a preflight of a task, on the devices present or for a TPU."""
