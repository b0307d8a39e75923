"""Data that a TPU has to pad, and data that has to stay on its host."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gates import gate_tasks
from gates.on_tpu import assert_same_run, on_both
from helpers import config, trained

import dist_train as dt
from dist_train.check import compiler, tracing
from dist_train.rewrites import row_masks
from dist_train.storage.progress import Cursor

pytestmark = pytest.mark.slow

layers = keras.layers


def batched(task, sizes, shape):
    """The task with its arrays in batches of these sizes, whose number only the data tells."""

    def make():
        made = task(count=sum(sizes))
        parts = [np.split(member, np.cumsum(sizes)[:-1]) for member in made.train_data]
        specs = tf.TensorSpec([None, *shape]), tf.TensorSpec([None], tf.int32)
        data = tf.data.Dataset.from_generator(
            lambda: zip(*parts, strict=True), None, None, None, specs
        )
        return dt.Task(**vars(made) | {"train_data": data, "eval_data": data.take(3)})

    return make


def assert_one_device_in_one_program(tpu, task, **settings):
    on_tpu = trained(task, config(None, jit_compile="auto", **settings), strategy=tpu)
    assert_same_run(on_tpu, trained(task, config(1, **settings)))
    assert len(on_tpu.engine.loops) == len(on_tpu.engine.evaluator.loops) == 1


@pytest.mark.core
def test_batch_norm_takes_a_users_batches_of_1_to_17_rows_on_8_replicas(tpu_of_8):
    task = batched(gate_tasks.cnn, [24, *range(1, 18)], (6, 6, 1))
    assert_one_device_in_one_program(tpu_of_8, task, log_every=1)


def test_batches_that_are_larger_than_the_first_take_few_programs(tpu):
    task = batched(gate_tasks.cnn, [2, 7, 5, 1, 8], (6, 6, 1))
    on_tpu = trained(task, config(None, jit_compile="auto"), strategy=tpu)
    on_cpu = trained(task, config(1))
    assert_same_run(on_tpu, on_cpu)
    assert len(on_tpu.engine.loops) == 2  # Of 1 and 4 rows on each replica.
    data = on_cpu.task.eval_data
    expected = on_cpu.task.model.predict(data, verbose=0)
    np.testing.assert_allclose(on_tpu.predict(data), expected, atol=1e-5)


@pytest.mark.parametrize("last", [11, *range(1, 11), *range(12, 18)])
@pytest.mark.sampled(17)
def test_batch_norm_takes_any_last_batch_of_ours_on_8_replicas(tpu_of_8, last):
    def task():
        return gate_tasks.cnn(24 + last)

    assert_one_device_in_one_program(tpu_of_8, task, batch_size=24, epochs=2, shuffle=True)


class Counting(keras.Layer):
    """Merges the rows with another axis, joins two views of them, and counts them in each way."""

    def build(self, shape):
        self.norm, self.dense = layers.BatchNormalization(), layers.Dense(2)
        self.seen = self.add_weight((), "zeros", "int32", trainable=False, name="seen")

    def call(self, x, training=None):
        rows = tf.shape(x)[0]
        self.seen.assign_add(rows)
        views = tf.reshape(tf.concat([x, x * x], 0), [-1, x.shape[-1]])
        mixed = self.dense(self.norm(views, training=training))
        self.add_loss(tf.reduce_sum(mixed**2) / tf.cast(tf.size(mixed), tf.float32))
        self.add_loss(tf.reduce_mean(tf.abs(tf.transpose(mixed))))
        return tf.reshape(tf.add_n(tf.split(mixed, 2)), [rows, -1])


def test_every_sum_and_count_of_rows_is_masked(tpu):
    def task():
        x, y = gate_tasks.normal(3, 2, count=13), np.float32(np.arange(13) % 3 == 0)[:, None]
        data = x, y, np.linspace(0.5, 2, 13, dtype="float32")
        model = keras.Sequential(
            [Counting(), layers.Dense(1, "sigmoid", activity_regularizer="l2")]
        )
        metrics = [keras.metrics.AUC(9), keras.metrics.BinaryIoU(), "root_mean_squared_error"]
        model.compile("sgd", "binary_crossentropy", metrics=metrics, weighted_metrics=["accuracy"])
        return dt.Task(model=model, train_data=data, eval_data=data)

    assert_one_device_in_one_program(tpu, task, batch_size=10, epochs=2)


def test_batch_norm_takes_a_recurrent_layer_and_a_metric_for_each_label(tpu):
    def task():
        x = gate_tasks.normal(3, 2, count=11)
        stack = [layers.BatchNormalization(), layers.GRU(2), layers.Dense(2, "sigmoid")]
        model, auc = keras.Sequential(stack), keras.metrics.AUC(9, multi_label=True, num_labels=2)
        model.compile("sgd", "binary_crossentropy", metrics=[auc])
        return dt.Task(model=model, train_data=(x, np.float32(x[:, 0] > 0)))

    on_tpu = trained(task, config(None, batch_size=8), strategy=tpu)
    assert_same_run(on_tpu, trained(task, config(1, batch_size=8)))
    assert len(on_tpu.engine.loops) == 1


def with_an_added_gradient(layer, x):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda dy: dy + 0.01 * x))(x)


def counted_in_a_loop(layer, x):
    rows = tf.shape(x)[0]

    def add(n, total):
        return n + 1, total + x * x / tf.cast(rows, tf.float32)

    total = tf.while_loop(lambda n, _: n < 2, add, (0, tf.zeros_like(x)), maximum_iterations=2)[1]
    layer.state.assign(0.5 * layer.state + tf.reduce_sum(total))
    return x


def with_a_gradient_penalty(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.reduce_sum(tf.tanh(x))
    layer.add_loss(tf.reduce_mean((tf.norm(tape.gradient(total, x), axis=1) - 1) ** 2))
    return x


class Applying(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.state = function, self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    "step", [with_an_added_gradient, counted_in_a_loop, with_a_gradient_penalty]
)
def test_a_step_that_masks_would_change_is_not_masked(step):
    def task():
        model = keras.Sequential([layers.Dense(3, "tanh"), Applying(step), layers.Dense(1)])
        data = gate_tasks.normal(4, count=11), gate_tasks.normal(1, count=11)
        return dt.Task(model=model, optimizer=keras.optimizers.SGD(), loss="mse", train_data=data)

    target = compiler.CompilerTarget.parse("v5e-2")
    engine = tracing.build(tracing.of_task(task, {}), dt.Config(batch_size=8), target)
    engine.prepare(Cursor())
    accumulator = engine.train_loop.steps[0].accumulator
    assert accumulator.depends_on_rows and (
        step is with_an_added_gradient or "the op" in accumulator._why_unpadded
    )


def test_an_id_that_is_out_of_range_is_named_in_a_prediction(tpu):
    runner = dt.Runner(gate_tasks.padded, config(None, batch_size=4), strategy=tpu)
    with pytest.raises(dt.UsageError, match=r"index 40, which is outside the valid range \[0, 9\)"):
        runner.predict(np.full((3, 16), 40))


def test_a_whole_batch_loss_takes_batch_norm_on_uneven_shares(tpu):
    params = {"normalized": True}
    assert_same_run(*on_both(tpu, gate_tasks.contrastive, config(2, batch_size=8), params=params))


def test_a_fault_in_the_masks_is_caught_by_the_audit(tpu, monkeypatch, capsys):
    monkeypatch.setattr(row_masks, "_masked", lambda tensor, *_: tensor)
    assert_same_run(*on_both(tpu, gate_tasks.bare, config(2, batch_size=8)))
    assert "row_masks changes" in capsys.readouterr().err


def test_batch_norm_that_cannot_be_padded_is_refused_before_the_first_update(tpu):
    task = batched(gate_tasks.cnn, [8, 8, 3], (6, 6, 1))
    runner = dt.Runner(task, config(None, self_check=False), strategy=tpu)
    with pytest.raises(dt.UsageError, match="divide evenly among the 2 replicas"):
        runner.train()
    assert runner.step == 0


class Positions(keras.Layer):
    """Has no row for a position past the 20th."""

    def __init__(self):
        super().__init__()
        self.table, self.supports_masking = self.add_weight((20, 3), name="table"), True

    def call(self, x):
        return x + self.table[: tf.shape(x)[1]]


def texts(batch=None, is_masked=True):
    random = np.random.default_rng(0)
    lengths = [3, 9, 5, 4, 18, 2, 7, 6, 12, 1, 4]
    examples = [(random.integers(1, 9, n, "int32"), n % 3) for n in lengths]
    specs = tf.TensorSpec([None], tf.int32), tf.TensorSpec([], tf.int32)
    data = tf.data.Dataset.from_generator(lambda: iter(examples), output_signature=specs)
    data = data.padded_batch(batch) if batch else data

    def task():
        stack = [layers.Embedding(9, 3, mask_zero=is_masked), Positions()]
        stack += [layers.GlobalAveragePooling1D(), layers.BatchNormalization()]
        return gate_tasks.classifier(stack, [], train_data=data, eval_data=data)

    return task


@pytest.mark.parametrize("batch", [None, 4])
def test_lengths_that_vary_go_into_buckets_that_the_model_can_take(tpu, batch):
    on_tpu, on_cpus = on_both(tpu, texts(batch), config(2, batch_size=None if batch else 4))
    assert_same_run(on_tpu, on_cpus)
    assert len(on_tpu.engine.loops) == 2  # Of 16 and 20 positions, for batches of 9, 18 and 12.
    data = on_cpus.task.eval_data
    np.testing.assert_allclose(on_tpu.predict(data), on_cpus.predict(data), atol=1e-5)


def test_batches_whose_padding_counts_keep_their_lengths(tpu, capsys):
    on_tpu, on_cpus = on_both(tpu, texts(4, is_masked=False), config(2, quiet=False))
    assert_same_run(on_tpu, on_cpus)
    assert len(on_tpu.engine.loops) == 3 and "compiles again" in capsys.readouterr().err


def test_a_mean_over_positions_weighs_batches_of_other_lengths_as_on_cpus(tpu):
    def task():
        data = texts(4)().train_data.map(lambda tokens, _: (tokens, tokens % 3))
        return gate_tasks.classifier([layers.Embedding(9, 3)], [], train_data=data, eval_data=data)

    assert_same_run(*on_both(tpu, task, config(2)))


def test_strings_that_the_step_does_not_read_stay_on_the_host(tpu):
    examples = {"x": gate_tasks.normal(4), "id": np.array([f"row {n}" for n in range(19)])}

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3)

        def call(self, inputs):
            return self.dense(inputs["x"])

    def task():
        data = examples, np.arange(19) % 3
        return gate_tasks.classifier([], [], model=Model(), train_data=data, eval_data=data)

    on_tpu, on_cpus = on_both(tpu, task, config(2, batch_size=8))
    assert_same_run(on_tpu, on_cpus)
    assert on_tpu.predict(examples, keep=["id"])["id"].tolist() == examples["id"].tolist()
