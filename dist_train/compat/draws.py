"""Random draws: whose state they advance, and how to make them repeat or vanish."""

import contextlib
import copy
import functools
import inspect
import pickle
import random
import types
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from tensorflow.python.eager import context
from tensorflow.python.ops import (
    control_flow_v2_func_graphs,
    gen_random_ops,
    gen_stateless_random_ops,
    gen_stateless_random_ops_v2,
    stateful_random_ops,
)

from dist_train.compat import patching
from dist_train.host import python_draws

_draw = tf.random


def _per_parameter(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameter)], 0)


def _shuffled(key: tf.Tensor, value: tf.Tensor, **_: object) -> tf.Tensor:
    return tf.gather(value, tf.argsort(_draw.stateless_uniform(tf.shape(value)[:1], key)))


# For each stateful op, the same distribution from a stateless seed and the op's own arguments.
STATELESS: dict[str, Callable[..., tf.Tensor]] = {
    "RandomUniform": lambda key, shape, dtype, **_: _draw.stateless_uniform(
        shape, key, dtype=dtype
    ),
    "RandomUniformInt": lambda key, shape, minval, maxval, **_: _draw.stateless_uniform(
        shape, key, minval, maxval, maxval.dtype
    ),
    "RandomStandardNormal": lambda key, shape, dtype, **_: _draw.stateless_normal(
        shape, key, dtype=dtype
    ),
    "TruncatedNormal": lambda key, shape, dtype, **_: _draw.stateless_truncated_normal(
        shape, key, dtype=dtype
    ),
    "RandomGamma": lambda key, shape, alpha, **_: _draw.stateless_gamma(
        _per_parameter(shape, alpha), key, alpha, dtype=alpha.dtype
    ),
    "RandomPoissonV2": lambda key, shape, rate, dtype, **_: _draw.stateless_poisson(
        _per_parameter(shape, rate), key, rate, dtype
    ),
    "Multinomial": lambda key, logits, num_samples, output_dtype, **_: _draw.stateless_categorical(
        logits, num_samples, key, output_dtype or tf.int64
    ),
    "RandomShuffle": _shuffled,
    "SampleDistortedBoundingBoxV2": lambda key, seed, seed2, T, **given: tuple(
        tf.raw_ops.StatelessSampleDistortedBoundingBox(seed=key, **given)
    ),
}
STATEFUL = {*STATELESS, "ParameterizedTruncatedNormal"}
_SAMPLERS = "Uniform", "LogUniform", "LearnedUnigram", "ThreadUnsafeUnigram", "FixedUnigram"
# The ops that take their seeds as attributes, whether or not they have a stateless form.
SEEDED = {*STATEFUL, *(f"{kind}CandidateSampler" for kind in _SAMPLERS)}
FUNCTIONS = {
    "RandomUniform": "random_uniform",
    "RandomUniformInt": "random_uniform_int",
    "RandomStandardNormal": "random_standard_normal",
    "TruncatedNormal": "truncated_normal",
    "RandomGamma": "random_gamma",
    "RandomPoissonV2": "random_poisson_v2",
    "Multinomial": "multinomial",
    "RandomShuffle": "random_shuffle",
}


def is_draw(kind: str) -> bool:
    """Returns whether an op of this kind draws random numbers."""
    is_random = any(
        word in kind for word in ("Random", "Multinomial", "Shuffle", "TruncatedNormal")
    )
    return is_random and not any(word in kind for word in ("Get", "Grad", "Dataset", "Index"))


def _filled(value: float) -> Callable[..., tf.Tensor]:
    return lambda shape, dtype, **_: tf.fill(shape, tf.constant(value, dtype))


# A uniform draw near 1 makes dropout keep everything.
_CONSTANT: dict[object, dict[str, Callable[..., tf.Tensor]]] = {
    gen_stateless_random_ops_v2: {
        "stateless_random_uniform_v2": _filled(0.98),
        "stateless_random_normal_v2": _filled(0.5),
        "stateless_truncated_normal_v2": _filled(0.5),
        "stateless_random_uniform_int_v2": lambda shape, minval, **_: tf.fill(shape, minval),
        "stateless_random_gamma_v3": lambda shape, alpha, **_: tf.broadcast_to(alpha, shape),
    },
    gen_stateless_random_ops: {
        "stateless_multinomial": lambda logits, num_samples, output_dtype, **_: tf.tile(
            tf.argmax(logits, 1, output_dtype)[:, None], [1, num_samples]
        ),
        "stateless_random_poisson": lambda shape, dtype, **_: tf.ones(shape, dtype),
        "stateless_random_binomial": lambda shape, dtype, **_: tf.ones(shape, dtype),
    },
}


@contextlib.contextmanager
def watching_python(note: Callable[[str], object]) -> Iterator[None]:
    """Calls `note` with a name whenever this thread draws from Python's or NumPy's global state."""

    def draw(name: str, original: Callable[..., object], *given: object, **named: object) -> object:
        note(name)
        return original(*given, **named)

    with _wrapping_python(
        lambda module, name: functools.partial(draw, f"{module.__name__}.{name}")
    ):
        yield


@contextlib.contextmanager
def own_to_this_thread(seed: int) -> Iterator[None]:
    """Makes `random` and `np.random` draw from `seed` on this thread, whatever others do."""
    own = {random: random.Random(seed), np.random: np.random.RandomState(seed)}

    def wrapper(module: types.ModuleType, name: str) -> Callable[..., object]:
        return lambda _, *given, **named: getattr(own[module], name)(*given, **named)

    with python_draws.supplying_this_thread(seed), _wrapping_python(wrapper):
        yield


def _wrapping_python(
    wrapper: Callable[[types.ModuleType, str], Callable[..., object]],
) -> contextlib.ExitStack:
    """Wraps, for this thread, each function that draws from Python's or NumPy's global state."""
    stack = contextlib.ExitStack()
    for module, name in _python_functions():
        stack.enter_context(patching.wrapped(module, name, wrapper(module, name)))
    return stack


@functools.cache
def _python_functions() -> list[tuple[types.ModuleType, str]]:
    return [
        (module, name)
        for module in (random, np.random)
        for name, value in list(vars(module).items())
        if isinstance(getattr(value, "__self__", None), random.Random | np.random.RandomState)
        if "state" not in name
    ]


@contextlib.contextmanager
def made_stateless(new_key: Callable[[], tf.Tensor | None]) -> Iterator[None]:
    """Makes `tf.random`'s stateful ops draw from `new_key()`, unless that returns `None`.

    Ops that were given the same seed draw alike, as they would otherwise.
    """
    keys: dict[Hashable, tf.Tensor] = {}

    def draw(
        kind: str,
        signature: inspect.Signature,
        original: Callable[..., tf.Tensor],
        *arguments: object,
        **options: object,
    ) -> tf.Tensor:
        given = _by_name(signature, arguments, options)
        seeds = given["seed"] or 0, given["seed2"] or 0
        stream = (tf.compat.v1.get_default_graph(), seeds) if any(seeds) else len(keys)
        if stream not in keys:
            keys[stream] = new_key()
        if keys[stream] is None:
            return original(*arguments, **options)
        return STATELESS[kind](tf.cast(keys[stream], tf.int64), **given)

    with contextlib.ExitStack() as stack:
        for kind, name in FUNCTIONS.items():
            wrapper = functools.partial(draw, kind, signature_of(gen_random_ops, name))
            stack.enter_context(patching.wrapped(gen_random_ops, name, wrapper))
        yield


def runs_once_in(graph: tf.Graph) -> bool:
    """Returns whether the graph that is being traced is `graph`, or a branch of it."""
    here = tf.compat.v1.get_default_graph()
    while here is not graph and isinstance(here, control_flow_v2_func_graphs.CondBranchFuncGraph):
        here = here.outer_graph
    return here is graph


@contextlib.contextmanager
def made_constant() -> Iterator[None]:
    """Replaces every draw by a constant, so that an example's result is its own."""

    def draw(
        constant: Callable[..., tf.Tensor],
        signature: inspect.Signature,
        _: Callable[..., tf.Tensor],
        *arguments: object,
        **options: object,
    ) -> tf.Tensor:
        return constant(**_by_name(signature, arguments, options))

    with contextlib.ExitStack() as stack:
        stack.enter_context(made_stateless(lambda: tf.zeros([2], tf.int64)))
        for module, constants in _CONSTANT.items():
            for name, constant in constants.items():
                wrapper = functools.partial(draw, constant, signature_of(module, name))
                stack.enter_context(patching.wrapped(module, name, wrapper))
        yield


@functools.cache
def signature_of(module: types.ModuleType, name: str) -> inspect.Signature:
    return inspect.signature(getattr(module, name))


def _by_name(
    signature: inspect.Signature, arguments: Sequence[object], options: Mapping[str, object]
) -> dict[str, object]:
    bound = signature.bind(*arguments, **options)
    bound.apply_defaults()
    return dict(bound.arguments)


class GlobalGenerators:
    """A run's own state of Python's, NumPy's, TensorFlow's and Keras's global generators."""

    _KERAS = ("global_random_seed", "global_seed_generator")

    def __init__(self) -> None:
        self._state: Any = None
        self._depth = 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Sets the program's state aside, so that a run's seeding does not restart its draws."""
        outer = None if self._depth else self._get()
        if outer and self._state:
            self._set(*self._state)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if outer:
                self._state = self._get()
                self._set(*outer)

    def _get(self) -> tuple[Any, ...]:
        runtime = context.context()
        of_keras = [global_state.get_global_attribute(name) for name in self._KERAS]
        of_tensorflow = runtime._seed, copy.copy(getattr(runtime, "_rng", None))
        return python_draws.get_state(), of_tensorflow, of_keras

    def _set(self, of_python: python_draws.State, of_tensorflow: Any, of_keras: Any) -> None:
        python_draws.set_state(of_python)
        runtime = context.context()
        runtime._seed, runtime._rng = of_tensorflow
        for name, value in zip(self._KERAS, of_keras, strict=True):
            global_state.set_global_attribute(name, value)


def plain_state() -> dict[str, Any]:
    """Returns the state of every global generator, as numbers, arrays and containers."""
    python, of_tensorflow = python_draws.get_state(), getattr(context.context(), "_rng", None)
    of_keras = global_state.get_global_attribute("global_seed_generator")
    return {
        "python": _with_an_array(python.of_python),
        "numpy": python.of_numpy,
        "supply": python.supply and list(python.supply),
        "tensorflow": of_tensorflow and _with_an_array(of_tensorflow.getstate()),
        "keras": None if of_keras is None else of_keras.state.numpy(),
    }


def set_plain_state(state: Mapping[str, Any], leaving: Collection[str] = ()) -> None:
    """Takes what `plain_state` has returned. `leaving` names Python's generators to leave alone."""
    if "python" not in leaving:
        random.setstate(_with_a_tuple(state["python"]))
    if "numpy" not in leaving:
        np.random.set_state(state["numpy"])
    if "supply" not in leaving:
        python_draws.set_supply(state["supply"] and python_draws.Supply(*state["supply"]))
    if state["tensorflow"] and (generator := getattr(context.context(), "_rng", None)):
        generator.setstate(_with_a_tuple(state["tensorflow"]))
    if state["keras"] is not None:
        if (of_keras := global_state.get_global_attribute("global_seed_generator")) is None:
            of_keras = keras.random.SeedGenerator(0)
            global_state.set_global_attribute("global_seed_generator", of_keras)
        of_keras.state.assign(state["keras"])


def position() -> int:
    """Returns a checksum that changes with every draw from a global generator."""
    return zlib.crc32(pickle.dumps(plain_state()))


def global_seed() -> int | None:
    return None if (seed := context.global_seed()) is None else int(seed)


def seed_unseeded_generators() -> None:
    """Makes `tf.random.Generator` take a run's seeds where it would ask the system for some."""
    if hasattr(from_system := stateful_random_ops.non_deterministic_ints, "__wrapped__"):
        return

    @functools.wraps(from_system)
    def ints(shape: list[int], dtype: tf.DType = tf.int64) -> tf.Tensor:
        if (seed := python_draws.next_seed("tensorflow", 63)) is None:
            return from_system(shape, dtype)
        return tf.constant(np.random.default_rng(seed).integers(2**31, size=shape), dtype)

    stateful_random_ops.non_deterministic_ints = ints


def _with_an_array(state: tuple[Any, ...]) -> list[Any]:
    return [state[0], np.array(state[1], np.int64), state[2]]


def _with_a_tuple(state: list[Any]) -> tuple[Any, ...]:
    return state[0], tuple(state[1].tolist()), state[2]
