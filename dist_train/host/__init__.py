"""This process and this machine, without TensorFlow."""
