"""LoRA on a pretrained language model, from raw text.

    dist-train train --task=lora --workdir=runs/lora [--set=text=book.txt] [--set=preset=FOLDER]

docs/recipes/lora.md has the result.
"""

import pydoc_data.topics

import keras

import dist_train as dt
from dist_train.recipes import hub
from dist_train.recipes.texts import read_lines


def _python_reference() -> list[str]:
    """Returns the paragraphs of prose in Python's language reference, which comes with Python."""
    pages = pydoc_data.topics.topics.values()
    paragraphs = (each for page in pages for each in page.split("\n\n") if each[:1].isalpha())
    return list(dict.fromkeys(" ".join(each.split()) for each in paragraphs if len(each) > 150))


@dt.defaults(batch_size=16, accumulation_steps=2, epochs=1, log_every=5, eval_every=10)
def lora(
    preset: str = "hf://distilbert/distilgpt2",
    text: str | None = None,
    rank: int = 4,
    length: int = 48,
    lr: float = 5e-3,
) -> dt.Task:
    lines = read_lines(text) if text else _python_reference()
    if len(lines) < 10:
        raise dt.UsageError(f"text={text} is too short. Give ten lines or more, each one example.")
    model = hub.from_preset("CausalLM", preset)
    model.preprocessor.sequence_length = length
    model.backbone.enable_lora(rank)
    for weight in model.trainable_weights:  # KerasHub leaves biases on, and does not save them.
        weight.trainable = "lora_kernel" in weight.name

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
