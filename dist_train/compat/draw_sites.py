"""Steps into TensorFlow's random ops, to number them and to move their streams."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.ops import (
    gen_random_ops,
    gen_stateful_random_ops,
    gen_stateless_random_ops,
    gen_stateless_random_ops_v2,
)

from dist_train.compat import code_sites, draws, patching
from dist_train.compat.tensor_types import Nest

_STATELESS = {
    gen_stateless_random_ops_v2: """stateless_random_gamma_v3 stateless_random_normal_v2
        stateless_random_uniform_full_int_v2 stateless_random_uniform_int_v2
        stateless_random_uniform_v2 stateless_shuffle stateless_truncated_normal_v2""",
    gen_stateless_random_ops: """stateless_multinomial stateless_parameterized_truncated_normal
        stateless_random_binomial stateless_random_poisson""",
}
_NUMBER = "_draw_site"
_VALUES_PER_DRAW = 2**32


@contextlib.contextmanager
def numbered(number: Callable[[], int]) -> Iterator[None]:
    """Notes `number()` on each random op that we could change, for `number_of`."""
    graph = tf.compat.v1.get_default_graph()

    def draw(original: Callable[..., tf.Tensor], *arguments: Nest, **options: Nest) -> tf.Tensor:
        drawn = original(*arguments, **options)
        if code_sites.is_part_of(graph):
            drawn.op._set_attr(_NUMBER, tf.compat.v1.AttrValue(i=number()))
        return drawn

    functions = _STATELESS | {gen_random_ops: " ".join(draws.FUNCTIONS.values())}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_even_strides())
        for module, names in functions.items():
            for name in names.split():
                stack.enter_context(patching.wrapped(module, name, draw))
        yield


def number_of(op: tf.Operation) -> int | None:
    """Returns `None` for a random op that is out of our reach, as in a loaded SavedModel."""
    return int(op.get_attr(_NUMBER)) if _NUMBER in op.node_def.attr else None


def is_out_of_reach(node: tf.compat.v1.NodeDef) -> bool:
    """Returns whether a node of a graph that was `numbered` draws, and has no number."""
    return draws.is_draw(node.op) and _NUMBER not in node.attr


@contextlib.contextmanager
def shifted(offset: Callable[[], tf.Tensor], applies: Callable[[], bool]) -> Iterator[None]:
    """Moves each stateless draw for which `applies()` to another stream, by an int64 offset."""
    graph = tf.compat.v1.get_default_graph()

    def draw(
        signature: inspect.Signature,
        original: Callable[..., tf.Tensor],
        *arguments: Nest,
        **options: Nest,
    ) -> tf.Tensor:
        given = dict(signature.bind(*arguments, **options).arguments)
        if code_sites.is_part_of(graph) and applies():
            given |= _shifted_key(given, offset())
        return original(**given)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_even_strides())
        for module, names in _STATELESS.items():
            for name in names.split():
                wrapper = functools.partial(draw, draws.signature_of(module, name))
                stack.enter_context(patching.wrapped(module, name, wrapper))
        yield


def _shifted_key(given: dict[str, tf.Tensor], offset: tf.Tensor) -> dict[str, tf.Tensor]:
    def shift(words: tf.Tensor) -> tf.Tensor:
        words = tf.convert_to_tensor(words)
        step = tf.one_hot(words.shape[0] - 1, words.shape[0], dtype=tf.int64) * offset
        if words.dtype == tf.uint64:
            return tf.bitcast(tf.bitcast(words, tf.int64) + step, tf.uint64)
        return words + tf.cast(step, words.dtype)

    if "seed" in given:
        return {"seed": shift(given["seed"])}
    key, counter = given["key"], given["counter"]
    if tf.is_symbolic_tensor(key) and key.op.type == "StatelessRandomGetKeyCounter":
        scrambled = tf.raw_ops.StatelessRandomGetKeyCounter(seed=shift(key.op.inputs[0]))
        return {"key": scrambled.key, "counter": scrambled.counter}
    # Philox counts within a stream in its counter's first word. ThreeFry has no second one.
    return {"counter": shift(counter)} if counter.shape == [2] else {"key": shift(key)}


def _even_strides() -> contextlib.AbstractContextManager[None]:
    """Advances a `tf.random.Generator` equally for a draw of any size.

    Its next draw would otherwise depend on how many examples a micro-batch has.
    """

    def skip(original: Callable[..., tf.Tensor], resource: tf.Tensor, **options: Nest) -> tf.Tensor:
        return original(resource, **options | {"delta": tf.constant(_VALUES_PER_DRAW, tf.uint64)})

    return patching.wrapped(gen_stateful_random_ops, "rng_read_and_skip", skip)
