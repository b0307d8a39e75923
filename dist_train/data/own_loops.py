"""Lets a script's own loops over a `Dataset` draw anew in each pass, as they do under `python`.

Under a global seed, TensorFlow starts a map's random ops afresh for each iterator. A script that
has set no seed must not meet that, only because `dist-train run` has set one.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator

import tensorflow as tf

from dist_train.compat import datasets, keyed_draws, patching
from dist_train.data.order import Order, seed_for
from dist_train.data.user_pipeline import UserPipeline, draws_freely


class _Here(threading.local):
    is_ours = False


_here = _Here()


@contextlib.contextmanager
def left_alone() -> Iterator[None]:
    """Marks the iterators that this thread makes in the block as ours, and not the script's."""
    outer, _here.is_ours = _here.is_ours, True
    try:
        yield
    finally:
        _here.is_ours = outer


@contextlib.contextmanager
def drawing_anew(seed: int, is_fitting: Callable[[], bool]) -> Iterator[None]:
    """Gives each of this thread's loops the draws of another epoch.

    Loops within a call of `fit` are counted apart, since a rerun may restore that call.
    """
    passes = {False: itertools.count(), True: itertools.count()}

    def iterate(
        original: Callable[[tf.data.Dataset], tf.data.Iterator], dataset: tf.data.Dataset
    ) -> tf.data.Iterator:
        applies = tf.executing_eagerly() and keyed_draws.is_seed_default()
        if _here.is_ours or not applies or not draws_freely(dataset):
            return original(dataset)
        role = "a loop in fit" if is_fitting() else "a loop"
        number = tf.constant(next(passes[is_fitting()]), tf.int64)
        with left_alone(), datasets.eagerly_beside(dataset):
            order = Order(seed_for(seed, role), number, shuffle=False)
            return original(UserPipeline(dataset).for_a_loop(order))

    with patching.wrapped(tf.data.Dataset, "__iter__", iterate):
        yield
