"""Ordinary Keras programs: `dist_train.scope`, `dist_train.fit` and `dist-train run`."""
