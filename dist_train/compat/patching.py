"""Steps into a library's function for one thread, and only for as long as a block runs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

from tensorflow.python.autograph.impl import api as autograph

from dist_train.compat.tensor_types import Nest

_ALL = 0  # No thread has this identifier.
_lock = threading.Lock()
# By owner and name: the original, and each thread's wrappers. Replicas are traced on threads
# that take turns, so their blocks overlap.
_installed: dict[
    tuple[int, str], tuple[Callable[..., object], dict[int, list[Callable[..., object]]]]
] = {}


@contextlib.contextmanager
def wrapped(
    owner: object, name: str, wrapper: Callable[..., object], in_all_threads: bool = False
) -> Iterator[None]:
    """Makes this thread call `wrapper(original, ...)` for a function or property of `owner`."""
    key = id(owner), name
    with _lock:
        if key not in _installed:
            _installed[key] = vars(owner)[name], {}
            setattr(owner, name, _dispatcher(*_installed[key]))
        original, by_thread = _installed[key]
        wrappers = by_thread.setdefault(_ALL if in_all_threads else threading.get_ident(), [])
        wrappers.append(wrapper)
    try:
        yield
    finally:
        with _lock:
            del wrappers[max(n for n, each in enumerate(wrappers) if each is wrapper)]
            if not any(by_thread.values()):
                setattr(owner, name, original)
                del _installed[key]


def _dispatcher(
    original: Callable[..., Nest], by_thread: dict[int, list[Callable[..., object]]]
) -> Callable[..., object] | property:
    if isinstance(original, property):
        return original.getter(_dispatcher(original.fget, by_thread))

    @functools.wraps(original)
    def dispatch(*arguments: object, **options: object) -> object:
        function = original
        for wrapper in (*by_thread.get(_ALL, ()), *by_thread.get(threading.get_ident(), ())):
            function = functools.partial(wrapper, function)
        return function(*arguments, **options)

    return autograph.autograph_artifact(dispatch)
