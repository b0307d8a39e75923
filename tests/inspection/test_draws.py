"""Random draws keep their distribution when a batch is cut, and hide nothing from the proofs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_keras import level_of, under_ours

layers, ops = keras.layers, keras.ops
ROWS, BATCHES = 7, 24


class Drawing(keras.Layer):
    """Gives w + draw(x). The loss is that output, so the metrics below see each example's draw."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.seeds = draw, keras.random.SeedGenerator(3)
        self.generator = tf.random.Generator.from_seed(5)
        self.w = self.add_weight((), "zeros")

    def call(self, x):
        return self.w + self.draw(self, x)


class ByRow(keras.Metric):
    """Holds the latest batch's outputs, each at the place that its label names."""

    def __init__(self):
        super().__init__(name="by_row")
        self.sums = self.add_variable((ROWS,), "zeros")

    def update_state(self, y, output, sample_weight=None):
        self.sums.assign_add(ops.sum(y * output, 0))

    def result(self):
        return 1 * self.sums


def drawn(draw, capsys, **settings):
    """Returns each batch's draws as [batch, row], and the level of the run."""

    def program():
        model = keras.Sequential([keras.Input((1,)), Drawing(draw)])
        model.compile(keras.optimizers.SGD(0.0), lambda _, output: output, metrics=[ByRow()])
        x, y = np.ones((ROWS, 1), "float32"), np.eye(ROWS, dtype="float32")
        history = model.fit(x, y, batch_size=ROWS, epochs=BATCHES, verbose=0).history
        return np.array(history["by_row"])

    return under_ours(program, **settings), level_of(capsys.readouterr().err)


def once(layer, x):
    return keras.random.uniform((), seed=layer.seeds) * x


def after_one_for_each_row(layer, x):
    unused = 0 * layer.generator.normal(tf.shape(x))
    return unused + layer.generator.uniform([]) * x


@tf.function
def traced_before(x):
    return tf.random.uniform([1, 1]) * x


def in_a_loop(layer, x):
    def body(n, total):
        return n + 1, total + keras.random.uniform((), seed=layer.seeds) / 3

    return tf.while_loop(lambda n, _: n < 3, body, (0, 0 * x))[1]


FOR_THE_BATCH = {
    "a layer's generator": once,
    "the global generator": lambda _, x: keras.random.uniform(()) * x,
    "a stateful op in a function": lambda _, x: traced_before(x),
    "a generator that has drawn for each row": after_one_for_each_row,
    "a loop": in_a_loop,
    "a branch that is differentiated": lambda layer, x: tf.cond(
        once(layer, 1.0) < 2, lambda: once(layer, x + layer.w), lambda: x
    ),
    "a layer that is made in the call": lambda _, x: layers.Activation(
        lambda v: v * keras.random.uniform(())
    )(x),
    "a branch": lambda layer, x: ops.cond(once(layer, 1.0) < 2, lambda: once(layer, x), lambda: x),
}


def from_a_drawn_seed(_, x):
    return tf.random.stateless_uniform(tf.shape(x), tf.random.uniform([2], 0, 10**6, tf.int32))


def for_one_example(layer, x):
    return tf.map_fn(lambda row: row * keras.random.uniform((), seed=layer.seeds), x)


FOR_EACH_ROW = {
    "beside a shared draw": lambda _, x: (
        keras.random.uniform(ops.shape(x)) + 0 * keras.random.uniform(())
    ),
    "from a seed that is drawn once": from_a_drawn_seed,
    "a generator": lambda layer, x: layer.generator.uniform(tf.shape(x)),
    "a loop over the examples": for_one_example,
    "a vectorized map": lambda _, x: tf.vectorized_map(lambda v: v * tf.random.uniform([]), x),
}


@pytest.mark.parametrize("name", FOR_THE_BATCH)
def test_a_draw_for_the_whole_batch_is_made_once(name, capsys):
    values, level = drawn(FOR_THE_BATCH[name], capsys)
    assert level == "cut"
    np.testing.assert_allclose(values, np.tile(values[:, :1], ROWS), 1e-5)
    assert len(set(values[:, 0])) == BATCHES and 0.3 < values.mean() < 0.7


@pytest.mark.parametrize("name", FOR_EACH_ROW)
def test_a_draw_for_each_example_differs_between_micro_batches(name, capsys):
    values, level = drawn(FOR_EACH_ROW[name], capsys)
    assert level == "cut"
    assert len(set(values.ravel())) == values.size and 0.4 < values.mean() < 0.6


def test_a_loaded_function_draws_anew_in_each_micro_batch(tmp_path, capsys):
    module = tf.Module()
    module.generator = tf.random.Generator.from_seed(1)
    draw = tf.function(lambda x: module.generator.uniform(tf.shape(x)))
    module.draw = draw.get_concrete_function(tf.TensorSpec([None, 1]))
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    values, _ = drawn(lambda _, x: loaded.draw(x), capsys)
    assert len(set(values.ravel())) == values.size


def mixed_sometimes(_, x):
    mixed = lambda: x * ops.cast(ops.shape(x)[0], "float32") + 0 * ops.flip(x, 0)  # noqa: E731
    return ops.cond(keras.random.uniform(()) < 0.9, mixed, lambda: x)


MIXING = {
    "a branch that is seldom skipped": (mixed_sometimes, {1, ROWS}),
    "a bound that is the batch's size": (
        lambda _, x: ops.cast(keras.random.randint(ops.shape(x), 0, ops.shape(x)[0]), "float32"),
        set(range(ROWS)),
    ),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_draw_does_not_hide_that_a_model_depends_on_its_batch(name, capsys):
    draw, possible = MIXING[name]
    values, level = drawn(draw, capsys)
    assert level == "uncut" and max(possible) in values and set(values.ravel()) <= possible


@pytest.mark.parametrize("k", [1, 2])
def test_a_gathered_loss_samples_once_for_all_replicas(k):
    def program():
        table = layers.Dense(500, use_bias=False)
        model = keras.Sequential([keras.Input((1,)), table])

        def loss(y, output):
            sampled, *_ = tf.random.uniform_candidate_sampler(tf.cast(y, tf.int64), 1, 5, True, 500)
            return tf.reduce_sum(tf.gather(output, sampled, axis=1), 1)

        model.compile("sgd", loss)
        before, ones = table.kernel.numpy(), np.ones((ROWS, 1), "float32")
        model.fit(ones, ones, batch_size=ROWS, verbose=0)
        return (before - table.kernel.numpy())[before != table.kernel.numpy()]

    np.testing.assert_allclose(under_ours(program, k=k, fallback=False), [0.01] * 5, 1e-4)


def test_python_code_that_draws_is_called_once_for_the_batch(capsys):
    def draw(_, x):
        value = tf.numpy_function(lambda: np.float32(np.random.rand()), [], tf.float32)
        return x * tf.ensure_shape(value, [])

    values, _ = drawn(draw, capsys)
    np.testing.assert_allclose(values, np.tile(values[:, :1], ROWS), 1e-5)
