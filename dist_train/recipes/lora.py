"""LoRA on a pretrained language model, from raw text.

    dist-train train --task=lora --workdir=runs/lora [--set=text=book.txt] [--set=preset=FOLDER]

docs/recipes/lora.md has the result.
"""

import dist_train as dt
from dist_train.recipes import hub


@dt.defaults(batch_size=16, accumulation_steps=2, epochs=1, log_every=5, eval_every=10)
def lora(
    preset: str = "hf://distilbert/distilgpt2",
    text: str | None = None,
    rank: int = 4,
    length: int = 48,
    lr: float = 5e-3,
) -> dt.Task:
    lines = hub.lines_of(text)
    model = hub.from_preset("CausalLM", preset)
    model.preprocessor.sequence_length = length
    hub.train_only_lora(model, rank)
    return hub.next_token_task(model, lines, lr)
