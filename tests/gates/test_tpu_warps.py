"""The image warp that a TPU computes from gathers, against TensorFlow's kernel."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gates import gate_tasks
from gates.on_tpu import assert_same_run
from helpers import config, trained

from dist_train.backends.tpu import warps
from dist_train.check import exactness
from dist_train.check.findings import Findings

layers = keras.layers

TRANSFORMS = np.float32(
    [
        [0.83, -0.57, 1.3, 0.61, 0.79, -2.1, 0, 0],
        [1, 0, -0.5, 0, 1, 2.5, 0, 0],  # Halfway between pixels.
        [7.3, 1.1, -1000.2, -2.7, 9.1, 3000.7, 0, 0],  # Far outside.
        [3, 0, -12, 0, 5, -15, 0, 0],  # On the edges of the reflections.
        [1.1, 0.2, 0.3, -0.1, 0.9, 0.4, -0.25, 0],  # One column is at infinity.
    ]
)


@pytest.mark.parametrize("fill_mode", ["CONSTANT", "NEAREST", "REFLECT", "WRAP"])
@pytest.mark.parametrize("interpolation", ["NEAREST", "BILINEAR"])
def test_a_warp_and_its_gradient_are_the_kernels(interpolation, fill_mode):
    random = np.random.default_rng(0)

    def both(images, transforms, size):
        given = {"images": images, "transforms": transforms, "output_shape": size}
        given |= {"fill_value": 3.0, "interpolation": interpolation, "fill_mode": fill_mode}
        return warps.warp(**given), tf.raw_ops.ImageProjectiveTransformV3(**given)

    for shape, dtype in ((5, 4, 6, 2), "float32"), ((5, 1, 3, 1), "uint8"):
        images = random.uniform(0, 9, shape).astype(dtype)
        np.testing.assert_allclose(*both(images, TRANSFORMS, [7, 9]), atol=1e-5)

    images = tf.constant(random.random((2, 4, 6, 2), "float32"))
    one_for_all = np.float32([[0.83, -0.57, 1.3, 0.61, 0.79, -2.1, 0.02, -0.03]])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(images)
        results = both(images, one_for_all, [5, 3])
    errors = tf.constant(random.random((2, 5, 3, 2), "float32"))
    np.testing.assert_allclose(*(tape.gradient(r, images, errors) for r in results), atol=1e-5)


@pytest.mark.slow
def test_a_model_that_warps_trains_evaluates_and_predicts_in_one_program(tpu):
    def task():
        # Each range has one value, since devices draw differently.
        stack = [layers.RandomRotation((0.1, 0.1)), layers.Conv2D(2, 1)]
        stack += [layers.RandomZoom((0.3, 0.3), fill_mode="constant"), layers.BatchNormalization()]
        stack += [layers.Lambda(lambda x: keras.ops.image.affine_transform(x, TRANSFORMS[0]))]
        data = gate_tasks.normal(4, 5, 1, count=11), np.arange(11) % 3
        return gate_tasks.classifier(
            [*stack, layers.Flatten()], [], train_data=data, eval_data=data
        )

    on_tpu = trained(task, config(None, jit_compile="auto", batch_size=8), strategy=tpu)
    on_cpu = trained(task, config(1, batch_size=8))
    assert_same_run(on_tpu, on_cpu)
    assert len(on_tpu.engine.loops) == 1
    images = on_cpu.task.eval_data[0]
    expected = on_cpu.task.model(images, training=False)
    np.testing.assert_allclose(on_tpu.predict(images), expected, atol=1e-5)
    exactness.compare(findings := Findings(), on_tpu.engine, task, {}, config(None, batch_size=8))
    assert not findings.faults
