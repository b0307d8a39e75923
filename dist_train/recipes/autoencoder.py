"""An autoencoder for ten inputs of which four are always zero, so six dimensions suffice.

    dist-train sweep --task=autoencoder --workdir=runs/autoencoder --cpu_devices=2 \\
        --grid=latent_dim=1,2,3,4,5,6,7,8,9

docs/recipes/autoencoder.md has the result.
"""

import keras
import numpy as np

import dist_train as dt


@dt.defaults(batch_size=64, accumulation_steps=2, epochs=20, eval_every=320, log_every=320)
def autoencoder(latent_dim: int = 6, width: int = 32, lr: float = 5e-3) -> dt.Task:
    points = np.random.default_rng(0).normal(size=(5120, 10)).astype("float32")
    points[:, 6:] = 0
    model = keras.Sequential(
        [
            keras.Input((10,)),
            keras.layers.Dense(width, "elu"),
            keras.layers.Dense(latent_dim, name="code"),
            keras.layers.Dense(width, "elu"),
            keras.layers.Dense(10),
        ]
    )
    return dt.Task(
        model=model,
        optimizer=keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(lr, 1280, 0.02)),
        loss="mse",
        train_data=(points[:4096], points[:4096]),
        eval_data=(points[4096:], points[4096:]),
    )
