"""A classifier for the UCI handwritten digits, which ship with dist_train.

    dist-train train --task=digits --cpu_devices=2

docs/recipes/digits.md has the result.
"""

import keras

import dist_train as dt
from dist_train.recipes.builders import UciDigits


@dt.defaults(batch_size=64, accumulation_steps=2, epochs=30, eval_every=230)
def digits(width: int = 128, lr: float = 5e-3, dropout: float = 0.2) -> dt.Task:
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Flatten(),
            keras.layers.Dense(width, "relu"),
            keras.layers.Dropout(dropout),
            keras.layers.Dense(width, "relu"),
            keras.layers.Dense(10),
        ]
    )
    return dt.Task(
        model=model,
        optimizer=keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(lr, 690, 0.02)),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        train_data=dt.data.tfds(UciDigits(), "train[:80%]"),
        eval_data=dt.data.tfds(UciDigits(), "train[80%:]"),
    )
