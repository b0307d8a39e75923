"""Launching: a supervisor, and the places where it can start workers. No TensorFlow here."""
