"""Lets a script's own loops over a `Dataset` draw anew in each pass, as they do under `python`.

Under a global seed, TensorFlow starts a map's random ops afresh for each iterator. A script that
has set no seed must not meet that, only because `dist-train run` has set one.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

import tensorflow as tf

from dist_train.compat import datasets, internals, keyed_draws, patching
from dist_train.compat.tensor_types import Count
from dist_train.data.order import Order, no_autograph, seed_for
from dist_train.data.stages import repeats_draws
from dist_train.data.user_pipeline import UserPipeline

IN_FIT = "a loop in fit"  # A key of `passes`.
_KEPT_ALIVE = (
    16  # A graph has only a dataset's tensor, and Python owns the functions that it calls.
)


class _Here(threading.local):
    is_ours = False


passes = collections.Counter[str]()  # The script's loops that have been given draws, by kind.
_counting = threading.Lock()
_here = _Here()
_looks: list[None] = []  # One for each look that is going on.


def is_left_alone() -> bool:
    return _here.is_ours or bool(_looks)


@contextlib.contextmanager
def left_alone() -> Iterator[None]:
    """Marks the iterators that this thread makes in the block as ours, and not the script's."""
    outer, _here.is_ours = _here.is_ours, True
    try:
        yield
    finally:
        _here.is_ours = outer


@contextlib.contextmanager
def left_alone_by_a_look() -> Iterator[None]:
    """Works as `left_alone` for all threads, since tf.data runs generators on its own."""
    _looks.append(None)
    try:
        yield
    finally:
        _looks.pop()


@contextlib.contextmanager
def drawing_anew(seed: int, is_fitting: Callable[[], bool]) -> Iterator[None]:
    """Gives each of the script's loops the draws of another epoch.

    Loops within a call of `fit` are counted apart, since a rerun may restore that call. Those of
    other threads, as in a generator, are counted for each kind of dataset, since threads race.
    """
    repeats = weakref.WeakKeyDictionary[tf.data.Dataset, bool]()
    latest_arguments = collections.deque[tf.data.Dataset](maxlen=_KEPT_ALIVE)
    passes.clear()
    own_thread = threading.get_ident()

    def applies(dataset: tf.data.Dataset) -> bool:
        if is_left_alone() or not keyed_draws.is_seed_default():
            return False
        if dataset not in repeats:
            repeats[dataset] = not datasets.is_symbolic(dataset) and repeats_draws(dataset)
        return repeats[dataset]

    def redrawn(dataset: tf.data.Dataset, is_one_pass: bool) -> tf.data.Dataset:
        role = IN_FIT if is_fitting() else "a loop"
        if threading.get_ident() != own_thread:
            role = f"a thread's loop over {datasets.length(dataset)} of {dataset.element_spec}"
        with _counting:
            number, passes[role] = passes[role], passes[role] + 1
        with datasets.eagerly_beside(dataset):
            pipeline = UserPipeline(dataset, keeps_seeds=True)
            if is_one_pass:
                return _one_pass(pipeline, seed_for(seed, role), number)
            return _anew_in_each_pass(dataset, pipeline, seed_for(seed, f"{role} {number}"))

    def read(
        original: Callable[..., object], dataset: tf.data.Dataset, *rest: object, **named: object
    ) -> object:
        if not applies(dataset):
            return original(dataset, *rest, **named)
        with left_alone():
            made = redrawn(dataset, is_one_pass=tf.executing_eagerly())
            if not tf.executing_eagerly():
                tf.compat.v1.add_to_collection("dist_train_loops", made)  # It has our functions.
            return original(made, *rest, **named)

    def pass_on(original: Callable[..., object], spec: tf.TypeSpec, value: object) -> object:
        return original(spec, for_a_graph(value))

    def for_a_graph(value: object) -> object:
        if isinstance(value, tf.data.Dataset) and applies(value):
            with left_alone():
                latest_arguments.append(value := redrawn(value, is_one_pass=False))
        return value

    def distribute(
        original: Callable[..., object],
        strategy: tf.distribute.Strategy,
        *given: object,
        **named: object,
    ) -> object:
        if datasets.is_default(strategy):  # It hands the dataset back as it is.
            return original(strategy, *given, **named)

        def changed(data: object) -> object:
            return (
                (lambda context: for_a_graph(data(context)))
                if callable(data)
                else for_a_graph(data)
            )

        return original(strategy, *map(changed, given), **{n: changed(v) for n, v in named.items()})

    with contextlib.ExitStack() as stack:
        for owner, name in datasets.READERS:
            stack.enter_context(patching.wrapped(owner, name, read, in_all_threads=True))
        stack.enter_context(patching.wrapped(*datasets.AS_ARGUMENT, pass_on, in_all_threads=True))
        for name in ("experimental_distribute_dataset", "distribute_datasets_from_function"):
            stack.enter_context(patching.wrapped(datasets.STRATEGY, name, distribute))
        yield


def _one_pass(pipeline: UserPipeline, seed: int, number: Count) -> tf.data.Dataset:
    return pipeline.for_a_loop(Order(seed, tf.cast(number, tf.int64), shuffle=False))


def _anew_in_each_pass(
    dataset: tf.data.Dataset, pipeline: UserPipeline, seed: int
) -> tf.data.Dataset:
    """Returns the dataset for a graph, which may read it any number of times."""
    copies: list[tf.data.Dataset] = []
    options = dataset.options()

    def copy(number: tf.Tensor) -> tf.Tensor:
        with left_alone():
            copies[:] = [*copies[-_KEPT_ALIVE:], _one_pass(pipeline, seed, number)]
        return tf.data.experimental.to_variant(copies[-1])

    @no_autograph
    def one_pass(drawn: tf.Tensor) -> tf.data.Dataset:
        if pipeline.needs_constant_epoch(draws_apart=True):
            variant = tf.py_function(copy, [drawn % 2**28], tf.variant)
            made = datasets.standing_for(dataset, tf.ensure_shape(variant, []))
        else:
            internals.seed_graph(1)  # Under the seed 0, a shuffle takes no tensor for its own.
            made = _one_pass(pipeline, seed, drawn % 2**28)
        return datasets.rewritten(made, options)

    made = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(1).flat_map(one_pass)
    if (length := datasets.length(dataset)) != tf.data.UNKNOWN_CARDINALITY:
        made = made.apply(tf.data.experimental.assert_cardinality(length))
    return made.with_options(options)
