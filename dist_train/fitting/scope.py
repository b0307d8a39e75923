"""The scope that says which config applies to a program's calls of `fit`."""

import contextlib
import dataclasses
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.backends import group_of
from dist_train.compat import keras_training, variables
from dist_train.config import Config, under_launcher
from dist_train.distribute import strategy as strategies
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.fitting import seeding
from dist_train.fitting.calls import Calls
from dist_train.host import hardware, heartbeat, launcher
from dist_train.model.variable_tracker import is_worth_sharding
from dist_train.scoring import calls as scoring
from dist_train.storage import files


class _Here(threading.local):
    scope: "Scope | None" = None
    is_fitting = False


@dataclasses.dataclass
class _Span:
    """The time for which a scope was open, by `variables.clock`."""

    scope: "Scope"
    start: int
    end: float = math.inf


_here = _Here()
_spans: list[_Span] = []
_last_used = weakref.WeakKeyDictionary[keras.Model, "Scope"]()


class Scope:
    """A config, with the devices and the calls of `fit` that go with it.

    It sets `precision`, and gives its devices to long calls of `evaluate` and `predict`. It is
    otherwise not in the way of anything that a program does.

    Attributes:
        on_exit: Each is called when the scope closes, with the error that closes it, if any.

    Args:
        is_seeded: Whether the caller seeds the program's generators itself.
    """

    def __init__(
        self,
        config: Config,
        strategy: tf.distribute.Strategy | None = None,
        is_seeded: bool = False,
    ) -> None:
        if not isinstance(config, Config):
            raise UsageError(f"config must be a dist_train.Config, not a {type(config).__name__}.")
        if config.run_eagerly:
            raise UsageError("run_eagerly is for tasks. Give it to model.compile() instead.")
        heartbeat.start()
        if config.workdir:  # The program may change its folder between two calls of `fit`.
            config = dataclasses.replace(config, workdir=files.absolute(config.workdir))
        self.config, self._strategy = config, strategy
        self.on_exit: list[Callable[[BaseException | None], None]] = []
        # A TPU and a group of workers must be joined before the program's first op. Otherwise
        # TensorFlow is not started here, since the program could no longer configure it then.
        workers = None
        if config.tpu or config.strategy == "tpu" or strategy or hardware.worker_count():
            workers = self.group
        elif config.cpu_devices or config.gpus:
            strategies.reserve(config)
        else:
            os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        self.calls = Calls(config, workers)
        if not is_seeded and (config.workdir or hardware.worker_count() > 1):
            seeding.take_over(config.seed, self.calls.seeding, lambda: _here.is_fitting)

    @functools.cached_property
    def group(self) -> WorkerGroup:
        given = self._strategy
        with variables.outside_any_strategy():
            return group_of(strategies.adopt(given) if given else strategies.create(self.config))

    @property
    def is_fitting(self) -> bool:
        return _here.is_fitting

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer, span, precision = _here.scope, _Span(self, variables.clock()), self.config.precision
        with contextlib.ExitStack() as stack:
            stack.enter_context(keras_training.noting_compiles())
            if outer is None:
                stack.enter_context(scoring.sharing(_scoring_devices))
            if precision != "float32":
                stack.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
                keras.config.set_dtype_policy(precision)
                stack.enter_context(keras_training.default_policy(precision))
            if self.config.shard_weights:
                stack.enter_context(tf.variable_creator_scope(_large_on_host))
            _here.scope = self
            _spans.append(span)
            try:
                yield
            except BaseException as error:
                self._exit(error)
                raise
            else:
                self._exit(None)
            finally:
                _here.scope, span.end = outer, variables.clock()

    def _exit(self, error: BaseException | None) -> None:
        while self.on_exit:
            self.on_exit.pop()(error)

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        """Marks this thread as inside a call of `fit`, and locks the workdir meanwhile."""
        _here.is_fitting = True
        try:
            with self.calls.held():
                yield
        finally:
            _here.is_fitting = False


@contextlib.contextmanager
def scope(
    config: Config | None = None, *, strategy: tf.distribute.Strategy | None = None
) -> Iterator[None]:
    """Says which config `fit`, `function` and `Loop` use in the block.

    `fit` also uses it later, for the models that are made in the block.

    ```python
    with dt.scope(dt.Config(accumulation_steps=4, workdir="runs/a")):
        model = build_model()
        model.compile("adam", "mse")
    dt.fit(model, x, y, batch_size=512)
    ```

    Args:
        config: The devices, the accumulation and the workdir.
        strategy: A ready strategy, in place of the one that `config` describes.
    """
    config, outer = config or Config(), _here.scope
    if isinstance(config, Config):
        config = under_launcher(config, lambda: launcher.flags().get("workdir"))
    inner = Scope(config, strategy)
    if outer and outer.config.workdir == inner.config.workdir:
        inner.calls = outer.calls  # The outer scope holds the lock, and counts the calls.
    with inner.entered():
        yield


def is_fitting() -> bool:
    return _here.is_fitting


def current() -> Scope:
    """Returns the scope that is open on this thread, or else the default one."""
    return _here.scope or _default_scope()


def scope_of(model: keras.Model) -> Scope:
    """Returns the open scope, or else the last in which the model was built or compiled."""
    compiled = keras_training.loss_tracker(model).variables if model.compiled else []
    created_at = [
        variables.creation_order(part.value) for part in [*model.weights[:1], *compiled[:1]]
    ]
    found = (
        [span.scope for span in _spans if span.start < at < span.end][-1:] for at in created_at
    )
    earlier = [scope for scopes in found for scope in scopes]
    if model in _last_used:
        earlier.insert(0, _last_used[model])
    chosen = _here.scope or next(reversed(earlier), None) or _default_scope()
    if earlier and earlier[0].config.workdir == chosen.config.workdir and not chosen.calls.count:
        chosen.calls = earlier[0].calls  # A later phase of the same model goes on counting.
    _last_used[model] = chosen
    return chosen


def _scoring_devices() -> scoring.Devices:
    """Returns the devices for a call of `evaluate` or `predict`, which are this worker's own.

    A script may make such a call on its chief alone, where the other workers would never join in.
    """
    scope = current()
    if _here.is_fitting or scope.config.shard_weights:  # The devices have no room for more copies.
        return scoring.Devices()
    group = scope.group
    if group.backend.compiles_steps:
        return scoring.Devices()
    is_compared = bool(scope.config.workdir) or group.size > 1
    return scoring.Devices(group.devices, is_compared and group.backend.uses_host_memory)


def _large_on_host(create: variables.Creator, **options: Any) -> tf.Variable:
    """Keeps a variable that will be sharded off the first GPU, where it might not fit."""
    with tf.init_scope(), tf.device("/CPU:0"):
        value = options["initial_value"]
        options["initial_value"] = value = value() if callable(value) else value
        if is_worth_sharding(tf.TensorShape(np.shape(value))):
            return create(**options)
    return create(**options)


@functools.cache
def _default_scope() -> Scope:
    return Scope(under_launcher(Config(), lambda: launcher.flags().get("workdir")))
