"""What the recipes on pretrained weights share."""

import importlib
import os
import pydoc_data.topics
import types
from collections.abc import Sequence

import keras

import dist_train as dt
from dist_train.data.sources import Source
from dist_train.errors import UsageError
from dist_train.hooks import Hook
from dist_train.recipes.texts import read_lines

ON_PRETRAINED = ("gpt2", "instruct", "lora", "pretrained_classifier")


def keras_hub() -> types.ModuleType:
    """Imports KerasHub, or says how to install it."""
    try:
        return importlib.import_module("keras_hub")
    except ImportError as error:
        raise UsageError(
            f'This recipe needs KerasHub ({error}). Run `pip install ".[hub]"` in the clone.'
        ) from None


def from_preset(kind: str, preset: str, **options: int | str) -> keras.Layer:
    """Loads a KerasHub task of the class named `kind` from a preset."""
    models = keras_hub().models
    preset = os.path.expanduser(preset)
    if preset.startswith((".", os.sep)) and not os.path.isdir(preset):
        raise UsageError(f"preset={preset} is no folder. Name one, or a preset of KerasHub's.")
    return getattr(models, kind).from_preset(preset, **options)


def train_only_lora(model: keras.Model, rank: int) -> None:
    """Adds a LoRA adapter to a KerasHub task's backbone, and freezes every other weight."""
    model.backbone.enable_lora(rank)
    for weight in model.trainable_weights:  # KerasHub leaves biases on, and does not save them.
        weight.trainable = "lora_kernel" in weight.name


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
    training = [line for n, line in enumerate(lines) if n % 10]
    held_out = lines[::10][:256]
    return token_task(model, dt.data.arrays(training), dt.data.arrays(held_out), lr, ["accuracy"])


def token_task(
    model: keras.Model,
    training: Source,
    held_out: Source,
    lr: float,
    metrics: Sequence[str] = (),
    hooks: Sequence[Hook] = (),
) -> dt.Task:
    """Returns a task that has a label for each token, and a rate that warms up and decays."""
    steps = dt.total_steps()
    warm_up = max(1, steps // 10)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, max(1, steps - warm_up), warmup_target=lr, warmup_steps=warm_up
    )
    return dt.Task(
        model=model,
        optimizer=keras.optimizers.AdamW(rate, global_clipnorm=1.0),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=list(metrics),
        train_data=training,
        eval_data=held_out,
        hooks=hooks,
    )
