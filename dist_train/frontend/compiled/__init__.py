"""A compiled Keras model as objectives that do what its `fit` would do on one device."""
