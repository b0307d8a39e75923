"""Fine-tunes every weight of a pretrained GPT-2, with the weights divided among the replicas.

    dist-train train --task=gpt2 --workdir=runs/gpt2 [--set=text=book.txt]

docs/recipes/gpt2.md has the result.
"""

import dist_train as dt
from dist_train.recipes import hub


@dt.defaults(batch_size=8, epochs=1, shard_weights=True, log_every=5)
def gpt2(
    preset: str = "hf://distilbert/distilgpt2",
    text: str | None = None,
    length: int = 48,
    lr: float = 1e-4,
) -> dt.Task:
    lines = hub.lines_of(text)
    model = hub.from_preset("CausalLM", preset)
    model.preprocessor.sequence_length = length
    return hub.next_token_task(model, lines, lr)
