"""Reads prompts and their answers from a user's JSON Lines file, or makes up a few."""

import collections
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from dist_train.errors import UsageError
from dist_train.host.text_files import read_text

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_NAMES = ("Ada", "Ben", "Cleo", "Dan", "Eve", "Finn", "Grace", "Hugo", "Iris", "Jack")
_PLACES = ("Paris", "Rome", "Cairo", "Lima", "Oslo", "Tokyo", "Dublin", "Sydney")
_FORMS = (
    ("Greet {name}, who is in {place}.", "Hello, {name}! How is {place}?"),
    ("{name} has moved to {place}. Where does {name} live?", "In {place}."),
    ("{name} has moved to {place}. Who lives there?", "{name} does."),
    ("Ask whether {name} likes {place}.", "Do you like {place}, {name}?"),
)


class Pair(NamedTuple):
    """One example. `place` names it in an error, such as "line 3 of chats.jsonl"."""

    prompt: str
    answer: str
    place: str


def generated() -> list[Pair]:
    """Returns 320 short instructions whose answers follow from their prompts."""
    filled = (
        [text.format(name=name, place=place) for text in form]
        for form in _FORMS
        for place in _PLACES
        for name in _NAMES
    )
    return [Pair(prompt, answer, f"pair {n}") for n, (prompt, answer) in enumerate(filled, 1)]


def read(path: str, prompt_key: str, answer_key: str) -> list[Pair]:
    """Returns the pairs of a file of JSON objects, which may be indented or be in one list."""
    return [
        Pair(
            _text(record, "prompt_key", prompt_key, place),
            _text(record, "answer_key", answer_key, place),
            place,
        )
        for record, place in _records(path)
    ]


def _records(path: str) -> Iterator[tuple[object, str]]:
    text = re.sub("\r\n?", "\n", read_text(path, "The file of pairs"))
    # An answer that is a number keeps its digits as they were written.
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, strict=False, object_pairs_hook=_without_repeats
    )
    start, end, line = 0, 0, 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except KeyError as error:
            raise UsageError(
                f"The record that starts on line {line} of {path} has the key {error} twice. "
                "Write each pair as an object of its own."
            ) from None
        except json.JSONDecodeError as error:
            raise UsageError(
                f"The record that starts on line {line} of {path} is not JSON: {error.msg} at line "
                f"{error.lineno}, column {error.colno}. Write one object on each line, with double "
                'quotes, as in {"prompt": "2 + 2?", "answer": "4"}.'
            ) from None
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield item, f"item {number} of the list on line {line} of {path}"
        else:
            yield value, f"line {line} of {path}"


def _without_repeats(items: list[tuple[str, object]]) -> dict[str, object]:
    for key, count in collections.Counter(key for key, _ in items).items():
        if count > 1:
            raise KeyError(key)
    return dict(items)


def _text(record: object, parameter: str, key: str, place: str) -> str:
    if not isinstance(record, dict):
        raise UsageError(f"The record at {place} is not a JSON object, so it has no {key!r}.")
    if key not in record:
        raise UsageError(
            f"The record at {place} has no {key!r}. Its keys are {list(record)}. "
            f"Choose one with --set={parameter}=KEY."
        )
    if not isinstance(value := record[key], str):
        raise UsageError(f"The {key!r} at {place} is {json.dumps(value):.40}, which is not text.")
    if re.search("[\ud800-\udfff]", value):
        raise UsageError(f"The {key!r} at {place} has half of a character, such as a cut emoji.")
    return value
