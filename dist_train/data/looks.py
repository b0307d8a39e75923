"""Undoes a look at the data: a sample or a trial, which plain Keras would not have read."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from dist_train.compat import dataset_graphs, datasets, side_effects
from dist_train.data import generators, own_loops
from dist_train.data.caches import Caches
from dist_train.data.python_state import PythonState
from dist_train.data.sources import DatasetSource, Source


def may_be_undone(code: object) -> bool:
    """Returns whether a loader holds nothing, such as a queue, that no look could put back."""
    state = PythonState([code], lambda dataset: dataset)
    return state.restore()


@contextlib.contextmanager
def python_calls_undone(in_graphs: bool) -> Iterator[list[object]]:
    """Puts back what a model's `tf.numpy_function` or `tf.py_function` changes in a trial.

    Args:
        in_graphs: As in `side_effects.calling_python_by`.

    Yields:
        A list that gets each function which has changed something, or may have.
    """
    with_state: list[object] = []

    def call(function: Callable[..., object], *inputs: object) -> object:
        before = PythonState([function], lambda dataset: dataset)
        try:
            return function(*inputs)
        finally:
            after = PythonState([function], lambda dataset: dataset)
            is_unchanged = before.equals(after)
            after.restore()
            if not (before.restore() and is_unchanged):
                with_state.append(function)

    with side_effects.calling_python_by(call, in_graphs):
        yield with_state


@contextlib.contextmanager
def undone(source: Source) -> Iterator[None]:
    """Puts back the Python state and the variables that reading `source` in the block changes.

    Read it with `Order.is_look`, which protects the state that tf.data itself holds, and drop every
    iterator before the block ends. A generator whose state cannot be put back keeps its pass.
    """
    code, variables, tables = list(source.python_code), [], []
    passes: list[generators.Passes] = []
    if isinstance(source, DatasetSource) and hasattr(source, "dataset"):  # It has been opened.
        passes = generators.of(source.dataset)
        code += dataset_graphs.python_code(source.dataset)
        for stage in datasets.stages(source.dataset):
            variables += datasets.written_variables(stage)
            tables += datasets.written_tables(stage)
    entries = [
        tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
        for handle, keys, values in tables
    ]
    values = [variable.read_value() for variable in variables]
    state = PythonState(
        code,
        lambda dataset: Caches(dataset).safe(dataset, is_look=True),
        keeping=[each.function for each in passes],
    )
    try:
        with contextlib.ExitStack() as stack, own_loops.left_alone_by_a_look():
            for each in passes:
                stack.enter_context(each.looked_at(state.is_reversible))
            yield
    finally:
        if state.restore() or passes:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            for (handle, *_), (keys, held) in zip(tables, entries, strict=True):
                tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=held)
