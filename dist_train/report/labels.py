"""Shortens texts for a table or an axis without making two of them alike."""

import os
from collections.abc import Sequence


def shortened(texts: Sequence[str], limit: int) -> list[str]:
    """Shortens texts over `limit`, dropping their shared start first.

    They stay whole if two would become equal.
    """
    long = {text for text in texts if len(text) > limit}
    shared = len(os.path.commonprefix(sorted(long))) if len(long) > 1 else 0  # noqa: RUF071
    start = max(0, shared - 8) if shared > limit // 2 else 0
    short = {text: ("…" if start else "") + text[start:][:limit] for text in long}
    if len(set(short.values())) < len(short):
        return list(texts)
    return [short.get(text, text) for text in texts]
