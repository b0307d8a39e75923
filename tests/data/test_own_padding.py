"""Examples of different shapes give what each gives alone, however they are padded."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from drawn_programs import Attending
from helpers import assert_close, config, weights

import dist_train as dt

pytestmark = pytest.mark.slow
layers, RANDOM = keras.layers, np.random.default_rng(0)
IMAGES = [np.full((size, size, 1), 3.0, "float32") for size in (8, 32, 16)]
STEPS = [RANDOM.normal(size=(length, 2)).astype("float32") for length in (2, 9, 4)]
IDS = [RANDOM.integers(1, 9, length, "int32") for length in (2, 9, 4)]


def task_of(examples, make):
    def task():
        sizes = zip(*(example.shape for example in examples), strict=True)
        shape = [each[0] if len(set(each)) == 1 else None for each in sizes]
        data = tf.data.Dataset.from_generator(
            lambda: ((example, [1.0]) for example in examples),
            output_signature=(tf.TensorSpec(shape, examples[0].dtype), tf.TensorSpec([1])),
        )
        model = keras.Sequential([*make(), layers.Dense(1)])
        optimizer = keras.optimizers.SGD(0.1)
        return dt.Task(
            model=model, optimizer=optimizer, loss="mse", train_data=data, eval_data=data
        )

    return task


def resizing():
    return [layers.Resizing(4, 4), layers.GlobalAveragePooling2D()]


def embedded(mask_zero, *more):
    return [layers.Embedding(9, 2, mask_zero=mask_zero), *more, layers.GlobalAveragePooling1D()]


def summed():
    return [layers.Dense(2, bias_initializer="ones"), layers.Lambda(lambda x: tf.reduce_sum(x, 1))]


CASES = {
    "resized images": (IMAGES, resizing, True),
    "ids with no mask": (IDS, lambda: embedded(False), True),
    "an empty example": ([x[:n] for x, n in zip(STEPS, (2, 0, 4), strict=True)], summed, True),
    "masked ids": (IDS, lambda: embedded(True), False),
    "attention": (IDS, lambda: embedded(True, Attending()), False),
    "masked steps": (STEPS, lambda: [layers.GlobalAveragePooling1D()], False),
}


@pytest.mark.parametrize("name", CASES)
def test_an_update_and_a_score_are_those_of_the_examples_alone(name):
    examples, make, runs_alone = CASES[name]
    runner = dt.Runner(task_of(examples, make), config(batch_size=3))
    assert runner.engine.pipeline.format.is_unpadded == runs_alone
    model = keras.Sequential([*make(), layers.Dense(1)])
    model(examples[0][None])
    model.set_weights(weights(runner))
    with tf.GradientTape() as tape:
        outputs = tf.concat([model(example[None]) for example in examples], 0)
        loss = tf.reduce_mean((outputs - 1) ** 2)
    pairs = zip(model.get_weights(), tape.gradient(loss, model.weights), strict=True)
    expected = [value - 0.1 * tf.convert_to_tensor(gradient) for value, gradient in pairs]

    assert runner.evaluate()["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert_close(runner.predict(runner.task.eval_data), outputs)
    runner.train()
    assert_close(weights(runner), expected)


def test_a_loss_over_the_positions_of_an_example_takes_them_together():
    examples = [(steps, np.eye(len(steps), dtype="float32")[0]) for steps in STEPS]

    def task():
        specs = tf.TensorSpec([None, 2]), tf.TensorSpec([None])
        data = tf.data.Dataset.from_generator(lambda: examples, output_signature=specs)
        scores = layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([scores, layers.Lambda(lambda x: tf.nn.softmax(x[..., 0]))])
        loss, optimizer = "categorical_crossentropy", keras.optimizers.SGD(0.1)
        return dt.Task(model=model, optimizer=optimizer, loss=loss, train_data=data, eval_data=data)

    expected = np.mean([-tf.nn.log_softmax(steps.sum(1))[0] for steps in STEPS])
    loss = dt.Runner(task, config(batch_size=3)).evaluate()["loss"]
    assert loss == pytest.approx(expected, rel=1e-5)


def test_examples_that_can_neither_be_padded_nor_run_alone_are_refused():
    task = task_of(IMAGES, lambda: [*resizing(), layers.BatchNormalization()])
    with pytest.raises(dt.UsageError, match=r"batch norm .* needs a batch\. Give them one shape"):
        dt.Runner(task, config(batch_size=3))
