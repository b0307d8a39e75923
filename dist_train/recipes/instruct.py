"""Instruction tuning: LoRA on prompts and their answers, with the loss on the answers alone.

    dist-train train  --task=instruct --workdir=runs/instruct [--set=data=pairs.jsonl]
    dist-train export --workdir=runs/instruct --for_transformers --to=tuned

docs/recipes/instruct.md has the result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

import dist_train as dt
from dist_train.data.sources import Source
from dist_train.recipes import hub, pairs

SEPARATOR = "\n"  # It follows each prompt, and tells the model to start its answer.
_MOST_HELD_OUT = 256
_LONGEST_SAMPLE = 64  # Tokens.


class Example(NamedTuple):
    """A pair, and its token ids. The answer's ids end with the end token."""

    pair: pairs.Pair
    prompt: list[int]
    answer: list[int]

    @property
    def positions(self) -> int:
        """Returns the length of the model's input. The last token is only a label."""
        return len(self.prompt) + len(self.answer) - 1


@dt.defaults(batch_size=16, accumulation_steps=2, epochs=3, log_every=6)
def instruct(
    preset: str = "hf://distilbert/distilgpt2",
    data: str | None = None,
    prompt_key: str = "prompt",
    answer_key: str = "answer",
    length: int = 512,
    skip_longer: bool = False,
    rank: int = 8,
    lr: float = 5e-3,
    samples: int = 3,
) -> dt.Task:
    given = pairs.read(data, prompt_key, answer_key) if data else pairs.generated()
    model = hub.from_preset("CausalLM", preset)
    hub.train_only_lora(model, rank)
    model.sampler = hub.keras_hub().samplers.GreedySampler()
    preprocessor, tokenizer = model.preprocessor, model.preprocessor.tokenizer
    # GPT-2 has no start token of its own, and Transformers puts none before a prompt.
    preprocessor.add_start_token &= tokenizer.start_token_id not in (None, tokenizer.end_token_id)
    preprocessor.build(None)  # Or the first sample would change the model in mid-run.

    length = min(length, getattr(model.backbone, "max_sequence_length", length))
    examples = _fitting(_tokenized(given, preprocessor), length, skip_longer)
    if len(examples) < 2:
        raise dt.UsageError(
            f"data={data} has {len(examples)} pairs of up to {length} tokens. Give two or more, "
            "since one is held out."
        )
    # Files are often sorted by topic, so the held-out pairs are drawn at random.
    shuffled = [examples[n] for n in np.random.default_rng(0).permutation(len(examples))]
    count = min(max(1, len(examples) // 10), _MOST_HELD_OUT)
    held_out, training = shuffled[:count], shuffled[count:]
    width = max(example.positions for example in examples)

    shown = held_out[:samples]
    prompts = [example.pair.prompt + SEPARATOR for example in shown]
    most_tokens = min(length, max((len(e.prompt) for e in shown), default=0) + _LONGEST_SAMPLE)

    def log_samples(runner: dt.Runner, event: dt.Event) -> None:
        if event.kind == "eval":
            answers = model.generate(prompts, most_tokens, strip_prompt=True)
            texts = map(str.__add__, prompts, answers)
            runner.log({f"sample_{n}": text for n, text in enumerate(texts, 1)})

    padding = tokenizer.pad_token_id
    return hub.token_task(
        model,
        _arrays(training, width, padding),
        _arrays(held_out, width, padding),
        lr,
        hooks=[log_samples] if shown else [],
    )


def _tokenized(given: Sequence[pairs.Pair], preprocessor: keras.Layer) -> list[Example]:
    """Tokenizes each prompt apart from its answer, as it is when the model generates."""
    tokenizer = preprocessor.tokenizer
    start = [tokenizer.start_token_id] if preprocessor.add_start_token else []

    def ids(texts: list[str]) -> list[list[int]]:
        return [[int(token) for token in row] for row in tokenizer(texts)] if texts else []

    prompts = ids([pair.prompt + SEPARATOR for pair in given])
    answers = ids([pair.answer for pair in given])
    return [
        Example(pair, start + prompt, [*answer, tokenizer.end_token_id])
        for pair, prompt, answer in zip(given, prompts, answers, strict=True)
    ]


def _fitting(examples: Sequence[Example], length: int, skip_longer: bool) -> list[Example]:
    """Returns the examples of up to `length` tokens. A cut answer would teach the wrong text."""
    longer = [example for example in examples if example.positions > length]
    if longer and not skip_longer:
        longest = max(longer, key=lambda example: example.positions)
        raise dt.UsageError(
            f"{len(longer)} of the pairs are over {length} tokens long. The longest has "
            f"{longest.positions}, at {longest.pair.place}. Raise --set=length if the model takes "
            "more, or leave them out with --set=skip_longer=true."
        )
    return [example for example in examples if example.positions <= length]


def _arrays(examples: Sequence[Example], width: int, padding: int) -> Source:
    """Returns inputs, next tokens and weights as [examples, width], padded at the end.

    A position has weight 1 if its next token is part of the answer, and otherwise 0.
    """
    tokens, labels = np.full((2, len(examples), width), padding, "int32")
    is_real, weights = np.zeros(tokens.shape, bool), np.zeros(tokens.shape, "float32")
    for row, example in enumerate(examples):
        ids, end = example.prompt + example.answer, example.positions
        tokens[row, :end], labels[row, :end], is_real[row, :end] = ids[:-1], ids[1:], True
        weights[row, end - len(example.answer) : end] = 1
    return dt.data.arrays({"token_ids": tokens, "padding_mask": is_real}, labels, weights)
