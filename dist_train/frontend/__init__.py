"""From a task or a call of `fit` to a `Program`. Nothing below asks which one it was."""
