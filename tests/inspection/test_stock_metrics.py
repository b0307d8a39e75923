"""Every one of Keras's metrics is shown to add up, so that none makes a run gather its outputs."""

import inspect

import keras
import numpy as np
from against_keras import X, Y
from helpers import config

import dist_train as dt

_ARGUMENTS = {"num_classes": 2, "target_class_ids": [1], "precision": 0.5, "recall": 0.5}
_ARGUMENTS |= {"sensitivity": 0.5, "specificity": 0.5, "fn": keras.losses.mean_squared_error}
# The first three take no labels. A hinge asks whether all of a batch's labels are 0 or 1.
_LEFT_OUT = ("Metric", "Mean", "Sum", "Hinge", "SquaredHinge")


def test_every_stock_metric_is_cut():
    def task():
        metrics = []
        for name, kind in vars(keras.metrics).items():
            if isinstance(kind, type) and name not in _LEFT_OUT:
                wanted = inspect.signature(kind).parameters.items()
                given = {
                    n: _ARGUMENTS[n]
                    for n, own in wanted
                    if own.default is own.empty and n in _ARGUMENTS
                }
                is_for_labels = name.startswith("Sparse") or name in ("IoU", "MeanIoU")
                metrics += [] if is_for_labels else [kind(name=name, **given)]
        of_classes = [metric for metric in metrics if "IoU" in metric.name]
        model = keras.Sequential([keras.layers.Dense(2, "softmax")])
        model.compile(
            "sgd",
            "mse",
            metrics=of_classes,
            weighted_metrics=[m for m in metrics if m not in of_classes],
        )
        return dt.Task(
            model=model, train_data=(X, np.eye(2, dtype="f")[np.int32(Y[:, 0] > 0)], X[:, 0] ** 2)
        )

    program = dt.Runner(task, config(2, batch_size=8, quiet=False)).engine.program
    assert len(program.metrics) > 30 and program.level == "cut"
