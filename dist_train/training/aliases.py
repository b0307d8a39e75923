"""Keeps two names for one object together across a checkpoint, as in `self.now = self.stages[1]`.

Such a place is stored as a *link*: another place's path, and the keys that lead into its value.
"""

import types
from collections.abc import Collection, Iterator, Mapping

KEY = "link"
_DEEPEST, _LONGEST = 3, 1000
Link = list[str | int]


def find(
    now: Mapping[str, object], before: Mapping[str, object], changed: Collection[str]
) -> dict[str, Link]:
    """Returns a link for each place that a resume would otherwise part from what it shares.

    Args:
        now: The value of each place, by its path.
        before: The same, before the first use.
        changed: The places whose values have changed.
    """
    homes: dict[int, Link] = {}
    # A member of a container is a better home than a name, which may come and go.
    for path, value in now.items():
        for keys, member in _members(value, []):
            homes.setdefault(id(member), [path, *keys])
    for path, value in before.items():
        if isinstance(value, types.FunctionType) or (_is_shared(value) and now.get(path) is value):
            homes.setdefault(id(value), [path])
    links = {}
    for path, value in now.items():
        home, *keys = link = homes.get(id(value), [path])
        is_own_member = path.startswith((f"{home}:", f"{home}."))
        is_moved = value is not before.get(path) or (bool(keys) and home in changed)
        if home != path and is_moved and not is_own_member:
            links[path] = link
    return links


def is_link(form: object) -> bool:
    return isinstance(form, dict) and KEY in form


def follow(form: object, first: Mapping[str, object], now: Mapping[str, object]) -> object:
    """Returns a link's object, from the places as they were made and as they have been restored."""
    assert isinstance(form, dict)
    home, *keys = form[KEY]
    value = now[home] if keys else first[home]
    for key in keys:
        if not isinstance(value, list | tuple | dict):
            raise LookupError(key)
        value = value[key]
    return value


def _is_shared(value: object) -> bool:
    return isinstance(value, list | dict | set | types.FunctionType)


def _members(value: object, keys: Link) -> Iterator[tuple[Link, object]]:
    if isinstance(value, list | tuple | dict) and len(value) <= _LONGEST and len(keys) < _DEEPEST:
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str | int) and (_is_shared(member) or isinstance(member, tuple)):
                if _is_shared(member):
                    yield [*keys, key], member
                yield from _members(member, [*keys, key])
