"""Transfer learning as a Keras script: in Keras's `fit` on one device, or in ours on two."""

import runtime_settings  # isort: skip  (It sets the environment.)
import contextlib

import keras
import transfer_learning as work
import workloads

import dist_train as dt


def _model(workload):
    base = keras.applications.MobileNetV2(
        (work.SIDE, work.SIDE, 3), include_top=False, weights=None
    )
    for n, layer in enumerate(base.layers):
        is_tuned = workload.name == "mobilenet-top" and n >= work.FIRST_TUNED
        layer.trainable = is_tuned and not isinstance(layer, keras.layers.BatchNormalization)
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)]
    model = keras.Sequential([base, *head])
    kernels = [weight for weight in model.weights if weight.name == "kernel"]
    for kernel, value in zip(kernels, work.kernels([k.shape for k in kernels]), strict=True):
        kernel.assign(value)
    optimizer = keras.optimizers.Adam(work.LEARNING_RATE, epsilon=workloads.EPSILON)
    model.compile(optimizer, workloads.keras_loss(workload))
    return model


def build(workload, ours=False, **settings):
    runtime_settings.apply()
    config = dt.Config(cpu_devices=workloads.REPLICAS, **settings)
    with dt.scope(config) if ours else contextlib.nullcontext():
        model = _model(workload)
    training, validation = work.data()

    def train(epochs):
        options = {"batch_size": workload.batch_size, "shuffle": False, "verbose": 0}
        fit = dt.fit if ours else keras.Model.fit
        history = fit(model, *training, epochs=epochs, validation_data=validation, **options)
        return history.history["val_loss"][-1]

    return train
