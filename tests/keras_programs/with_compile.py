"""Programs that leave the step to Keras. Only one of them asks dist_train anything."""

import dist_train as dt  # isort: skip
import math
import os
import signal

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers, ops
from made_up import COUNT, PLAIN, classes, normal, sentences


def transfer_learning():
    base = keras.Sequential([keras.Input((6, 6, 1)), layers.Conv2D(3, 3, activation="tanh")])
    model = keras.Sequential([keras.Input((6, 6, 1)), base, layers.Flatten(), layers.Dense(3)])
    x, y = normal(6, 6, 1), classes(3)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    base.trainable = False
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
    head = model.fit(x, y, **PLAIN)
    base.trainable = True
    rate = keras.optimizers.schedules.CosineDecay(0.05, 6)
    model.compile(keras.optimizers.SGD(rate, momentum=0.9), loss, metrics=["accuracy"])
    whole = model.fit(x, y, **PLAIN | {"epochs": 4}, initial_epoch=head.epoch[-1] + 1)
    return model, [head, whole]


def imbalanced_classes():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")])
    metrics = [keras.metrics.Precision(name="precision"), keras.metrics.AUC(name="auc")]
    model.compile(
        keras.optimizers.Adam(0.05),
        "binary_crossentropy",
        metrics=[*metrics, "accuracy"],
        weighted_metrics=["accuracy"],
    )
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(min_delta=10, patience=1, factor=0.5),
        keras.callbacks.EarlyStopping(min_delta=10, patience=3, restore_best_weights=True),
    ]
    history = model.fit(
        normal(4, count=30),
        classes(4, count=30) == 0,
        **PLAIN | {"epochs": 9},
        class_weight={0: 1, 1: 5},
        validation_split=0.2,
        callbacks=callbacks,
    )
    return model, [history]


def several_inputs_and_outputs():
    inputs = {"title": keras.Input((3,), name="title"), "tags": keras.Input((2,), name="tags")}
    shared = layers.Dense(4, "tanh")(layers.concatenate(list(inputs.values())))
    outputs = [
        layers.Dense(1, name="rank")(shared),
        layers.Dense(3, "softmax", name="team")(shared),
    ]
    model = keras.Model(inputs, outputs)
    model.compile(
        keras.optimizers.RMSprop(0.01, global_clipnorm=0.5),
        {"rank": "mse", "team": "sparse_categorical_crossentropy"},
        loss_weights={"rank": 0.2, "team": 1.0},
        metrics={"rank": ["mae"], "team": ["accuracy"]},
    )
    x, y = {"title": normal(3), "tags": normal(2, seed=1)}, [normal(1, seed=2), classes(3)]
    weights = np.abs(normal(seed=3))
    return model, [model.fit(x, y, sample_weight=weights, validation_data=(x, y), **PLAIN)]


def masked_rnn():
    model = keras.Sequential(
        [
            keras.Input((6,), dtype="int64"),
            layers.Embedding(12, 4, mask_zero=True),
            layers.GRU(4, return_sequences=True),
            layers.Dense(3, "softmax"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["acc"])
    return model, [model.fit(sentences(), classes(3, 6), **PLAIN)]


def transformer():
    ids = keras.Input((None,), dtype="int64")
    x = layers.Embedding(12, 4, mask_zero=True)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True))
    model = keras.Model(ids, layers.Dense(12)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    model.compile(keras.optimizers.SGD(0.2, weight_decay=0.1), loss, weighted_metrics=["accuracy"])
    lines = [line[line > 0] for line in sentences(7) if line[1]]
    data = tf.data.Dataset.from_generator(
        lambda: ((line[:-1], line[1:], np.ones(len(line) - 1)) for line in lines),
        output_signature=tuple(tf.TensorSpec([None], t) for t in ("int64", "int64", "float32")),
    ).padded_batch(8)
    return model, [model.fit(data, epochs=2, shuffle=False, verbose=0)]


def segmentation():
    def overlap(y, p):
        return 2 * ops.sum(y * p) / (ops.sum(y) + ops.sum(p))

    image = keras.Input((4, 4, 1))
    down = layers.AveragePooling2D(2)(layers.Conv2D(2, 3, padding="same", activation="tanh")(image))
    both = layers.concatenate([layers.UpSampling2D()(down), image])
    model = keras.Model(image, layers.Conv2D(1, 1, activation="sigmoid")(both))
    metrics = [overlap, keras.metrics.BinaryIoU(name="iou")]
    model.compile(keras.optimizers.SGD(1.0), keras.losses.Dice(), metrics=metrics)
    x, y = normal(4, 4, 1), classes(2, 4, 4, 1).astype("float32")
    return model, [model.fit(x, y, validation_data=(x[:7], y[:7]), **PLAIN)]


def siamese_network():
    def contrastive(same, distance):
        return ops.mean(same * distance**2 + (1 - same) * ops.relu(1 - distance) ** 2)

    tower = keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh")])
    pair = [keras.Input((4,)), keras.Input((4,))]
    model = keras.Model(pair, ops.norm(tower(pair[0]) - tower(pair[1]), axis=1, keepdims=True))
    model.compile(keras.optimizers.Adam(0.01), contrastive)
    return model, [model.fit([normal(4), normal(4, seed=1)], classes(2, 1), **PLAIN)]


def distillation():
    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.teacher = keras.Sequential([keras.Input((4,)), layers.Dense(3)], trainable=False)
            self.student = keras.Sequential(
                [keras.Input((4,)), layers.Dense(3, kernel_regularizer="l2")]
            )
            self.gap = keras.metrics.Mean(name="gap")

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            soft = [ops.softmax(logits / 3) for logits in (self.teacher(x), y_pred)]
            gap = keras.losses.KLDivergence(reduction="sum")(*soft)
            self.gap.update_state(gap)
            return 0.1 * super().compute_loss(x, y, y_pred, sample_weight) + 0.9 * gap

    model = Distiller()
    model.teacher.trainable = False
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.3), loss, metrics=["sparse_categorical_accuracy"])
    x, y = normal(4), classes(3)
    return model, [model.fit(x, y, validation_data=(x, y), **PLAIN)]


def sparse_autoencoder():
    class Penalised(keras.Layer):
        def call(self, x):
            self.add_loss(0.01 * ops.sum(ops.abs(x), axis=1))
            self.add_loss(0.1 * ops.mean(x**2))
            return x

    code = layers.Dense(2, activity_regularizer="l1", kernel_regularizer="l2")
    model = keras.Sequential([keras.Input((4,)), code, Penalised(), layers.Dense(4)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model, [model.fit(normal(4), normal(4), validation_split=0.2, **PLAIN)]


def endpoint_layer():
    class Endpoint(keras.Layer):
        def build(self, shape):
            self.error = keras.metrics.MeanAbsoluteError(name="error")

        def call(self, guess, target):
            self.add_loss(ops.mean((guess - target) ** 2))
            self.error.update_state(target, guess)
            return guess

    inputs = {"x": keras.Input((3,), name="x"), "target": keras.Input((1,), name="target")}
    model = keras.Model(inputs, Endpoint()(layers.Dense(1)(inputs["x"]), inputs["target"]))
    model.compile(keras.optimizers.SGD(0.1))
    return model, [model.fit({"x": normal(3), "target": normal(1, seed=1)}, **PLAIN)]


def recommender():
    class Recommender(keras.Model):
        def __init__(self):
            super().__init__()
            self.users = layers.Embedding(5, 3, embeddings_regularizer="l2")
            self.films = layers.Embedding(7, 3)

        def call(self, pair):
            return ops.sum(self.users(pair[:, 0]) * self.films(pair[:, 1]), axis=1, keepdims=True)

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            logs = super().compute_metrics(x, y, y_pred, sample_weight)
            return logs | {"mean_guess": ops.mean(y_pred)}

    model = Recommender()
    optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)
    model.compile(optimizer, keras.losses.Huber(), metrics=[keras.metrics.RootMeanSquaredError()])
    pairs = pd.DataFrame({"user": classes(5), "film": classes(7, seed=2)})
    held_out = pairs[:8].to_numpy(), normal(1, count=8)
    swap = keras.callbacks.SwapEMAWeights()
    history = model.fit(
        pairs, pd.Series(normal()), validation_data=held_out, callbacks=[swap], **PLAIN
    )
    return model, [history]


def time_series():
    series = normal(2, count=40)
    windows = keras.utils.timeseries_dataset_from_array(
        series[:-4], series[4:, :1], 4, batch_size=7
    )
    model = keras.Sequential([layers.Conv1D(2, 2), layers.Flatten(), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mae")
    history = model.fit(
        windows.repeat(),
        steps_per_epoch=3,
        epochs=4,
        validation_data=windows,
        validation_steps=2,
        validation_freq=2,
        callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.7)],
        shuffle=False,
        verbose=0,
    )
    return model, [history]


def files_in_a_py_dataset():
    class Batches(keras.utils.PyDataset):
        def __init__(self, turns):
            super().__init__()
            self.order, self.turns = np.arange(COUNT), turns

        def __len__(self):
            return math.ceil(COUNT / 10)

        def __getitem__(self, index):
            rows = self.order[10 * index : 10 * index + 10]
            return normal(4)[rows], keras.utils.to_categorical(classes(3), 3)[rows]

        def on_epoch_end(self):
            self.order = np.roll(self.order, 4 * self.turns)

    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")])
    f1 = keras.metrics.F1Score(name="f1")
    model.compile(keras.optimizers.SGD(0.5), "categorical_crossentropy", metrics=[f1])
    history = model.fit(
        Batches(1),
        validation_data=Batches(0),
        class_weight={2: 3.0},
        epochs=3,
        shuffle=False,
        verbose=0,
    )
    return model, [history]


def accumulating_from_a_generator():
    def batches():
        for seed in range(100):
            yield normal(3, count=5, seed=seed), normal(1, count=5, seed=seed + 1)

    model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 4, 0.5)
    optimizer = keras.optimizers.Adam(rate, gradient_accumulation_steps=2, use_ema=True)
    model.compile(optimizer, "mse")
    return model, [model.fit(batches(), steps_per_epoch=4, epochs=2, shuffle=False, verbose=0)]


def own_callback():
    class Anneal(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.losses = []

        def on_train_batch_end(self, batch, logs=None):
            self.losses.append(logs["loss"])
            weight.assign(weight * 0.8)
            self.model.stop_training = len(self.losses) == 5

        def on_epoch_end(self, epoch, logs=None):
            logs["sum_of_running_losses"] = sum(self.losses)
            logs["first_guess"] = float(self.model.predict(normal(3), verbose=0)[0, 0])

    weight = keras.Variable(1.0, trainable=False)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.05), lambda y, guess: weight * (y - guess) ** 2)
    x, y = normal(3), normal(1, seed=1)
    first = model.fit(x, y, **PLAIN | {"epochs": 5}, callbacks=[Anneal()])
    first.history["evaluated"] = [model.evaluate(x, y, verbose=0)]
    return model, [first, model.fit(x, y, **PLAIN)]


def text_classification():
    texts = np.array(
        [" ".join(f"w{word}" for word in line if word) for line in sentences()], object
    )
    vectorise = layers.TextVectorization(output_mode="multi_hot")
    vectorise.adapt(texts)
    model = keras.Sequential([keras.Input((), dtype="string"), vectorise, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), keras.losses.BinaryCrossentropy(from_logits=True))
    return model, [model.fit(texts, classes(2), **PLAIN)]


def long_enough_to_kill():
    """Shuffles, drops out and writes files. A worker dies once, in the epoch that KILL_AT names."""

    def each_epoch(epoch, logs):
        if dt.is_chief():
            with open("epochs.txt", "a") as file:
                print(epoch, file=file)
        with open(partial := f"latest.{os.getpid()}", "w") as file:
            print(epoch, file=file)
        os.replace(partial, "latest.txt")
        if str(epoch) == os.environ.get("KILL_AT") and not os.path.exists("killed"):
            os.makedirs("killed", exist_ok=True)
            os.kill(os.getpid(), signal.SIGKILL)

    model = keras.Sequential([keras.Input((3,)), layers.Dropout(0.2), layers.Dense(1)])
    x, y = np.random.normal(size=(COUNT, 3)), normal(1)
    model.compile("sgd", "mse")
    first = model.fit(x, y, 10, verbose=0)
    model.compile(keras.optimizers.Adam(0.1), "mse")
    callbacks = [
        keras.callbacks.ReduceLROnPlateau("loss", min_delta=9, patience=2),
        keras.callbacks.CSVLogger("log.csv"),
        keras.callbacks.ModelCheckpoint("last.keras"),
        keras.callbacks.LambdaCallback(on_epoch_end=each_epoch),
    ]
    second = model.fit(x, y, 10, 5, callbacks=callbacks)
    model.save("model.keras")
    return keras.saving.load_model("model.keras"), [first, second]
