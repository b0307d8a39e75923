"""Small tasks and an independent reference, shared by the tests."""

import keras
import numpy as np
import tensorflow as tf

import dist_train as dt

AUTO_XLA = {"jit_compile": "auto", "steps": 1000}  # A shorter plan would leave XLA out.


def config(replicas=2, k=1, **settings):
    """A quiet, unshuffled config. XLA is off unless a test is about it: it takes seconds."""
    base = {"cpu_devices": replicas, "accumulation_steps": k, "shuffle": False}
    return dt.Config(**base | {"quiet": True, "jit_compile": False} | settings)


class Scalar(keras.Layer):
    """One weight w, and the output w·x."""

    def __init__(self, start=0.0, **options):
        super().__init__()
        start = keras.initializers.Constant(start)
        self.w = self.add_weight(shape=(), initializer=start, name="w", **options)

    def call(self, x):
        return self.w * x


def output_as_loss(y, output):
    return output


def scalar_task(x, weights=None, optimizer=None, model=Scalar, **fields):
    """The task in which an example x has the loss w·x."""

    def task():
        data = x() if callable(x) else (np.float32(x), np.float32(x))
        data = data if weights is None else (*data, np.float32(weights))
        return dt.Task(
            model=model(),
            optimizer=optimizer() if optimizer else keras.optimizers.SGD(1.0),
            loss=output_as_loss,
            train_data=data,
            **fields,
        )

    return task


def batches(*elements):
    """A dataset of the given elements, whose every size may vary."""
    elements = [tuple(np.float32(member) for member in element) for element in elements]
    spec = tuple(tf.TensorSpec([None] * member.ndim) for member in elements[0])
    return tf.data.Dataset.from_generator(lambda: iter(elements), output_signature=spec)


def trained(task, settings, **options):
    runner = dt.Runner(task, settings, **options)
    runner.history = runner.train()
    return runner


def w(runner):
    return float(runner.task.model.w.numpy())


def weights(runner):
    return [variable.numpy() for variable in runner.weights.values()]


def copies(runner, variable):
    variable = variable.value if isinstance(variable, keras.Variable) else variable
    return [part.numpy() for part in runner.strategy.experimental_local_results(variable)]


def assert_close(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def regression_data(count=23, features=3, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, features)).astype("float32")
    return x, (x @ random.normal(size=(features, 2))).astype("float32")


def regression(width: int = 4, lr: float = 0.05, count: int = 23):
    model = keras.Sequential([keras.layers.Dense(width, "tanh"), keras.layers.Dense(2)])
    return dt.Task(
        model=model,
        optimizer=keras.optimizers.Adam(lr),
        loss="mse",
        metrics=["mae"],
        train_data=regression_data(count),
        eval_data=regression_data(9),
    )


def changed(**fields):
    return lambda: dt.Task(**vars(regression()) | {name: make() for name, make in fields.items()})


def reference(task, start, whole_batches, loss, build=None):
    """The weights after plain eager updates on one device, one for each whole batch.

    `loss(model, batch)` is the scalar objective, and `start` holds the first weights.
    """
    made = task()
    model, optimizer = made.model, made.optimizer or made.objectives[0].optimizer
    (build or loss)(model, whole_batches[0])
    variables = model.weights if isinstance(model, keras.Layer) else model.variables
    for variable, value in zip(variables, start, strict=True):
        variable.assign(value)
    trainable = [variable for variable in variables if variable.trainable]
    for batch in whole_batches:
        with tf.GradientTape() as tape:
            value = loss(model, batch)
        pairs = zip(tape.gradient(value, trainable), trainable, strict=True)
        optimizer.apply_gradients([(tf.convert_to_tensor(g), v) for g, v in pairs if g is not None])
    return [variable.numpy() for variable in variables]


def cut(data, size):
    """Arrays, cut into consecutive batches."""
    count = len(tf.nest.flatten(data)[0])
    return [
        tf.nest.map_structure(lambda array, at=at: tf.constant(array[at : at + size]), data)
        for at in range(0, count, size)
    ]


def check_against_reference(
    task, settings, whole_batches, loss, tolerance=1e-5, build=None, updates=None
):
    runner = dt.Runner(task, settings)
    start = weights(runner)
    runner.history = runner.train(updates)
    expected = reference(task, start, whole_batches, loss, build)
    assert any(not np.allclose(a, b, atol=1e-3) for a, b in zip(start, expected, strict=True))
    assert_close(weights(runner), expected, tolerance)
    for variable in runner.weights.values():
        first, *others = copies(runner, variable)
        assert all(np.array_equal(first, other) for other in others)
    return runner
