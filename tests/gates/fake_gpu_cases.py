"""Partitions runs for four fake GPUs. Each argument is a case, as JSON."""

import collections
import contextlib
import functools
import json
import os
import pathlib
import sys
import tempfile
import unittest.mock

from stand_ins import gpu_graphs

os.environ.update(gpu_graphs.environment())
import dist_train as dt  # isort: skip
import edited_passes
import keras
import own_steps
import pytest
import tensorflow as tf
from gates import gate_tasks
from stand_ins import fake_devices

from dist_train import export
from dist_train.backends.gpu import xla_pooling
from dist_train.compat import collectives, xla
from dist_train.engine.audit_passes import AuditPasses
from dist_train.loops import steps
from dist_train.storage.progress import Cursor
from dist_train.task import loading


def deep():
    """Twelve kernels of 9 MiB, which are about as many bytes as ResNet-50's gradients."""
    stack = [keras.layers.Dense(1536, "relu") for _ in range(12)]
    return gate_tasks.classifier(stack, gate_tasks.normal(1536), keras.optimizers.SGD())


def partition(task="bare", params=None, action="train", **settings):
    config = dt.Config(**{"batch_size": 12, "quiet": True} | settings)
    make = deep if task == "deep" else getattr(gate_tasks, task)
    try:
        runner = dt.Runner(lambda: make(**params or {}), config)
    except dt.UsageError as error:
        return {"refused": str(error)}
    found = gpu_graphs.partition(getattr(runner, action)).summary()
    return found | {"kept_on_host": runner.engine.program.analyses[0].kept_on_host}


def edited(task, **settings):
    """A run to which the edits of the graph apply, small as it is."""
    with pytest.MonkeyPatch.context() as patch:
        edited_passes.lower_thresholds(patch.setattr)
        config = dt.Config(**{"batch_size": 12, "quiet": True} | settings)
        runner = dt.Runner(getattr(gate_tasks, task), config)
        found = gpu_graphs.partition(runner.train).summary()
    return found | {"rewrites": runner.engine.rewrites_in_use()}


def resnet50():
    model = keras.applications.ResNet50(
        weights=None, input_shape=(32, 32, 3), pooling="avg", include_top=False
    )
    return gate_tasks.classifier([model], gate_tasks.normal(32, 32, 3), eval_data=None)


def probed(task="cnn", passes=True, **settings):
    """What runs in the steady loop of a model with batch norm, after the probe."""
    config = dt.Config(**{"batch_size": 12, "quiet": True} | settings)
    runner = dt.Runner(resnet50 if task == "resnet50" else getattr(gate_tasks, task), config)
    passing = unittest.mock.patch.object(xla_pooling, "_probe", lambda _: None)
    # TensorFlow cannot compile for a fake GPU.
    with (
        passing if passes else contextlib.nullcontext(),
        unittest.mock.patch.object(xla, "is_available", lambda _: True),
    ):
        graph = gpu_graphs.partition(runner.train)
    steady = [n for n in graph.loop if n.name in graph.collectives and "/else/" not in n.name]
    found = {"unordered": graph.unordered(), "reason": runner.engine.tuned.reason}
    found["copies_to_host"] = graph.copies_to_host()
    for node in steady:
        kind = "compiled" if node.attr["_XlaMustCompile"].b else node.op
        found.setdefault(kind, []).append(node.device[-5:])
    return found


def with_tokens_apart(**case):
    """The unordered pairs if our collectives do not take the tokens of the strategy's."""

    @functools.cache
    def new_tokens(strategy):
        with tf.init_scope(), unittest.mock.patch.object(collectives, "_launchers", lambda _: ()):
            return usual(strategy)

    usual = collectives.ordering_tokens.__wrapped__
    with unittest.mock.patch.object(collectives, "ordering_tokens", new_tokens):
        return {"pairs": partition(**case)["unordered"]}


def script(task="bare", params=None, **settings):
    """A model that `fit` borrows. Its initializers run on the host, since no GPU kernel can."""
    with tf.device("/CPU:0"):
        made = getattr(gate_tasks, task)(**params or {})
        made.model(made.train_data[0][:1])
        made.model.compile(keras.optimizers.SGD(), made.loss, metrics=list(made.metrics))
        made.model.optimizer.build(made.model.trainable_weights)

    def fit():
        with dt.scope(dt.Config(fallback=False, **settings)), tf.device("/CPU:0"):
            dt.fit(made.model, *made.train_data, batch_size=12, verbose=0)

    return gpu_graphs.partition(fit).summary()


def recipe(name, params, **settings):
    config = dt.Config(**loading.load(name).config_defaults | {"quiet": True} | settings)
    return gpu_graphs.partition(dt.Runner(name, config, params).train).summary()


def audit(task="bare", params=None, **settings):
    """Whether the audit's accumulation places. If it does not, it returns and is not cancelled."""
    config = dt.Config(**{"batch_size": 12, "quiet": True} | settings)
    engine = dt.Runner(lambda: getattr(gate_tasks, task)(**params or {}), config).engine
    with gpu_graphs.ranks_in_reverse():
        engine.prepare(Cursor())
    context, returned = engine.train_loop.steps[0].context, []
    gpu_graphs.partition(
        lambda: returned.append(
            AuditPasses(context, engine.shards, [], None).rewritten(context.rewrites)
        )
    )
    return {"places": not returned}


def on_the_cpu():
    """The ops of an LSTM that is trained and exported on the CPU of a host with GPUs."""
    runner = dt.Runner(gate_tasks.lstm, dt.Config(batch_size=19, cpu_devices=1, quiet=True))
    runner.train()
    with tempfile.TemporaryDirectory() as folder:
        export.export(runner, folder)
        served = pathlib.Path(folder, "saved_model.pb").read_bytes()
    return {"step": runner.step, "holds_cudnn": b"Cudnn" in served}


def own_step(name, **settings):
    """Where the products of a hand-written step are, once TensorFlow has placed its graph."""
    config = dt.Config(gpus="0,1", quiet=True, fallback=False, **settings)
    with dt.scope(config), tf.device("/CPU:0"):  # A fake GPU cannot initialize a variable.
        step, _, batches = own_steps.CASES[name](dt.function)
        cuts = []

        def place(call):
            with tf.device(None):
                cuts.append(gpu_graphs.partition(lambda: call.cut((), call.inputs)))
            raise StopIteration

        with contextlib.suppress(StopIteration), steps.watching(place):
            step(*batches[0])
    products = [node for node in cuts[0].nodes.values() if "MatMul" in node.op]
    return {
        "products": collections.Counter(node.device[-5:] for node in products),
    }


def case(of="partition", **arguments):
    return globals()[of](**arguments)


if __name__ == "__main__":
    fake_devices.load("GPU", 4)
    dt.Runner(gate_tasks.bare, dt.Config(batch_size=4, quiet=True))  # Keeps all four in sight.
    print("RESULT", json.dumps([case(**json.loads(text)) for text in sys.argv[1:]]))
