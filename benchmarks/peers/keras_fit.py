"""Keras `fit` on the backend in KERAS_BACKEND, accumulating in the optimizer.

On TensorFlow it has one device, since it raises under a strategy when it accumulates.
"""

import dataclasses
import os

import runtime_settings  # isort: skip  (It sets the environment.)
import keras
import workloads


def build(workload, jit=True, steps_per_execution=1, devices=1):
    runtime_settings.apply()
    if devices > 1:
        import jax

        # With only a thread per device, JAX's all-reduce can deadlock.
        os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count(), 2 * devices)))
        jax.config.update("jax_num_cpu_devices", devices)
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    if workload.network == "resnet18":  # Batch norm then sees the examples that a replica does.
        count = workload.micro_batches * workloads.REPLICAS
        workload = dataclasses.replace(workload, micro_batches=count)
    model = workloads.keras_model(workload)
    model.compile(
        workloads.keras_optimizer(workload, gradient_accumulation_steps=workload.micro_batches),
        workloads.keras_loss(workload),
        jit_compile=jit,
        steps_per_execution=steps_per_execution,
    )
    x, y = workload.data()
    position = 0

    def train(updates):
        nonlocal position
        epochs = -(-updates // workload.updates)
        rows = slice(position, position + updates // epochs * workload.batch_size)
        position = rows.stop % len(x)
        data = {"x": x[rows], "y": y[rows], "batch_size": workload.micro_batch}
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            elements = tf.data.Dataset.from_tensor_slices((x[rows], y[rows]))
            data = {"x": elements.batch(workload.micro_batch, drop_remainder=True).prefetch(8)}
        return model.fit(**data, epochs=epochs, shuffle=False, verbose=0).history["loss"][-1]

    return train
