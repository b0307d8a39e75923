"""Turns whatever a task gives as data into a `Source`."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import cast

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat.tensor_types import ArrayNest
from dist_train.data import grain_sources, sources
from dist_train.data.python_batches import PythonBatches
from dist_train.data.sources import Source
from dist_train.errors import UsageError


def as_source(data: object, seed: int = 0) -> Source:
    """Converts data. `seed` seeds NumPy's and Python's generators while Python code is read."""
    if isinstance(data, Source):
        return data
    if isinstance(data, tf.data.Dataset):
        return sources.dataset(data)
    if isinstance(data, tuple | list):
        return sources.ArraySource(tuple(data))
    if isinstance(data, dict | np.ndarray | tf.Tensor) or hasattr(data, "to_numpy"):
        return sources.arrays(data)
    if grain := sys.modules.get("grain"):
        if isinstance(data, grain.MapDataset):
            return grain_sources.MapSource(data)
        if isinstance(data, grain.IterDataset):
            return grain_sources.IterSource(data)
    if isinstance(data, Iterator):
        raise UsageError(
            "A generator can be read only once, and a task reads its data in every epoch and after "
            "every resume. Give the generator's function if it yields whole batches, or else "
            "use tf.data.Dataset.from_generator."
        )
    is_loader = isinstance(data, Iterable | keras.utils.PyDataset) and not isinstance(data, str)
    if is_loader or inspect.isgeneratorfunction(data):
        return PythonBatches(cast(Iterable[ArrayNest], data), seed, sends_events=True)
    raise UsageError(
        f"Data cannot be a {type(data).__name__}. Give arrays, a source from dist_train.data, a "
        "tf.data.Dataset, a Grain dataset, a PyDataset or a generator function."
    )
