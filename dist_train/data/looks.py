"""Undoes a look at the data: a sample or a trial, which plain Keras would not have read."""

import contextlib
from collections.abc import Iterator

from dist_train.compat import dataset_graphs, datasets
from dist_train.data.caches import Caches
from dist_train.data.python_state import PythonState
from dist_train.data.sources import DatasetSource, Source


@contextlib.contextmanager
def undone(source: Source) -> Iterator[None]:
    """Puts back the Python state and the variables that reading `source` in the block changes.

    Read it with `Order.is_look`, which protects the state that tf.data itself holds, and drop every
    iterator before the block ends.
    """
    code, variables = list(source.python_code), []
    if isinstance(source, DatasetSource) and hasattr(source, "dataset"):  # It has been opened.
        code += dataset_graphs.python_code(source.dataset)
        for stage in datasets.stages(source.dataset):
            variables += datasets.written_variables(stage)
    values = [variable.read_value() for variable in variables]
    state = PythonState(code, lambda dataset: Caches(dataset).safe(dataset, is_look=True))
    try:
        yield
    finally:
        if state.restore():
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
