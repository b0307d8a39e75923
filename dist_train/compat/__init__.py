"""Whatever an upgrade of TensorFlow or Keras can break. tests/compat pins each use."""
