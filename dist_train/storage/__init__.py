"""Everything that a format version covers. Importing it does not load TensorFlow."""
