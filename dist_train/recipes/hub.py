"""What the recipes on pretrained weights share."""

import os
import pydoc_data.topics
from typing import Any

import keras

import dist_train as dt
from dist_train.errors import UsageError
from dist_train.recipes.texts import read_lines

ON_PRETRAINED = ("gpt2", "lora", "pretrained_classifier")


def from_preset(kind: str, preset: str, **options: int | str) -> Any:
    """Loads a KerasHub task of the class named `kind` from a preset."""
    try:
        import keras_hub
    except ImportError as error:
        raise UsageError(
            f'This recipe needs KerasHub ({error}). Run `pip install ".[hub]"` in the clone.'
        ) from None
    preset = os.path.expanduser(preset)
    if preset.startswith((".", os.sep)) and not os.path.isdir(preset):
        raise UsageError(f"preset={preset} is no folder. Name one, or a preset of KerasHub's.")
    return getattr(keras_hub.models, kind).from_preset(preset, **options)


def lines_of(text: str | None) -> list[str]:
    """Returns a file's lines, or else the paragraphs of the reference that comes with Python."""
    if text and len(lines := read_lines(text)) < 10:
        raise UsageError(f"text={text} is too short. Give ten lines or more, each one example.")
    if text:
        return lines
    pages = pydoc_data.topics.topics.values()
    paragraphs = (each for page in pages for each in page.split("\n\n") if each[:1].isalpha())
    return list(dict.fromkeys(" ".join(each.split()) for each in paragraphs if len(each) > 150))


def next_token_task(model: keras.Model, lines: list[str], lr: float) -> dt.Task:
    """Returns the task of training a causal language model, with every tenth line held out."""
    steps = dt.total_steps()
    warm_up = max(1, steps // 10)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, max(1, steps - warm_up), warmup_target=lr, warmup_steps=warm_up
    )
    held_out = lines[::10]
    return dt.Task(
        model=model,
        optimizer=keras.optimizers.AdamW(rate, global_clipnorm=1.0),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        train_data=dt.data.arrays([line for n, line in enumerate(lines) if n % 10]),
        eval_data=dt.data.arrays(held_out[:256]),
    )
