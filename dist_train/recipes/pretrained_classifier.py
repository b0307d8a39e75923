"""A pretrained image classifier that trains its new head, and then all of its weights.

    dist-train train --task=pretrained_classifier --workdir=runs/a [--set=files=FOLDER]

docs/fine-tuning.md goes through it, from the install to the predictions.
"""

import keras
import tensorflow as tf

import dist_train as dt
from dist_train.recipes import hub
from dist_train.recipes.builders import FashionMnistFiles


def _in_colour(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.image.grayscale_to_rgb(image), label


@dt.defaults(batch_size=64, epochs=3, monitor="accuracy")
def pretrained_classifier(
    preset: str = "hf://timm/resnet18.a1_in1k",
    files: str | None = None,
    examples: int = 4000,
    side: int = 64,
    head_epochs: int = 1,
    head_lr: float = 1e-2,
    lr: float = 5e-4,
    unfrozen_at: int = 0,
) -> dt.Task:
    model = hub.from_preset("ImageClassifier", preset, num_classes=10)
    model.preprocessor.image_size = side, side
    model.backbone.trainable = unfrozen_at > 0
    # Batch norm keeps its pretrained statistics, so the result is the same on any devices.
    for layer in model.backbone.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False

    def unfreeze(runner: dt.Runner, event: dt.Event) -> None:
        if event.kind == "epoch" and event.epoch == head_epochs and not runner.is_complete:
            runner.rebuild({"unfrozen_at": event.step}, fresh_optimizer=True)

    def fashion(split: str) -> dt.data.Source:
        name = FashionMnistFiles(files) if files else "fashion_mnist"
        return dt.data.tfds(name, split).map(_in_colour)

    # The second phase has a new optimizer, whose schedule starts at 0.
    rate = (
        keras.optimizers.schedules.CosineDecay(lr, dt.total_steps() - unfrozen_at)
        if unfrozen_at
        else head_lr
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    test = fashion(f"test[:{examples // 4}]")
    return dt.Task(
        model=model,
        train_data=fashion(f"train[:{examples}]"),
        eval_data=fashion(f"train[-{examples // 4}:]"),
        eval_sets={"test": test},
        predict_data=test,
        hooks=[unfreeze],
    )
