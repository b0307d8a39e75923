"""Rewrites a dataset's function so that its random ops draw from a key, at any depth.

A draw is *free* if the user has chosen no seed for it, neither its own nor a global one. Under
`python` such a draw is independent of every other, in each pass over the data.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.data.util import structure
from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed

from dist_train.compat import dataset_graphs, datasets, draws, patching
from dist_train.compat.tensor_types import ConcreteFunction, Nest

_KEY, _SALT = "dist_train_key", "dist_train_salt"
_KEY_SPEC = tf.TensorSpec([2], tf.int64)
_SHUFFLES = ("ShuffleDataset", "ShuffleDatasetV3")
_CALLS = ("If", "Case", "StatefulPartitionedCall")
_MAPS = {"MapDataset", "ParallelMapDatasetV2", "FlatMapDataset", "InterleaveDataset"}
_MAPS |= {"ParallelInterleaveDatasetV4"}
_numbers = itertools.count()


class DefaultSeed(int):
    """A global seed that the user has not chosen. Each graph that is traced under it keeps it.

    Attributes:
        is_of_task: Whether it is a task's, which has no run under `python` to agree with.
    """

    is_of_task = False

    def __init__(self, value: int) -> None:
        self._ranks = weakref.WeakKeyDictionary[tf.data.Dataset, int]()
        self._counter = itertools.count()

    def __reduce__(self) -> tuple[type["DefaultSeed"], tuple[int]]:
        return type(self), (int(self),)

    def rank(self, cache: tf.data.Dataset) -> int:
        """Returns how many other caches had been asked about, under this seed, before this one."""
        if cache not in self._ranks:
            self._ranks[cache] = next(self._counter)
        return self._ranks[cache]


def seed_by_default(value: int, is_of_task: bool = False) -> None:
    """Seeds the generators of TensorFlow and Keras, and with them Python's and NumPy's."""
    keras.utils.set_random_seed(value)
    tf.random.set_seed(seed := DefaultSeed(value))
    seed.is_of_task = is_of_task


def default_seed() -> DefaultSeed | None:
    """Returns the global seed, unless there is none or the user has chosen it."""
    seed = context.global_seed()
    return seed if isinstance(seed, DefaultSeed) else None


def is_seed_default() -> bool:
    return default_seed() is not None


def keeping_chosen_seeds() -> contextlib.AbstractContextManager[None]:
    """Gives an op with a seed of its own the numbers that it has when no global seed is set."""

    def get_seed(original: Callable[..., object], op_seed: int | None) -> object:
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        seed = default_seed() if graph is None else graph.seed
        if op_seed is None or not isinstance(seed, DefaultSeed) or seed.is_of_task:
            return original(op_seed)
        return random_seed.DEFAULT_GRAPH_SEED, random_seed._truncate_seed(op_seed)

    return patching.wrapped(random_seed, "get_seed", get_seed, in_all_threads=True)


def is_seeded(shuffle: tf.data.Dataset) -> bool:
    """Returns whether the user has given a shuffle a seed, under `keeping_chosen_seeds`."""
    return datasets.shuffle_seeds(shuffle)[0] == random_seed.DEFAULT_GRAPH_SEED


def seeds_of(stage: tf.data.Dataset) -> set[tuple[int, int]]:
    """Returns the seeds that the user has chosen for the draws at the top of a function."""
    found = (op for each in datasets.functions(stage) for op in each.graph.get_operations())
    return {_seeds(op) for op in found if op.type in draws.STATELESS and not is_free(op)}


def keyed(
    stage: tf.data.Dataset, number: int, branch: tuple[int, ...] | None
) -> Callable[[tf.Tensor, Nest], Nest]:
    """Returns the stage's function, which now takes a key of shape [2] and an element.

    Args:
        number: Tells this stage's draws from another's.
        branch: Tells apart the uses of one stage in a pipeline. With `None`, only the draws at the
            top of the function are rewritten, and equal seeds always pair them.
    """
    wrapper = datasets.argument(stage, "map_func") or datasets.argument(stage, "predicate")
    function, graph = wrapper.function, wrapper.function.graph
    definition = graph.as_graph_def()
    placeholders = {tensor.op.name for tensor in graph.inputs}
    nodes = [node for node in definition.node if node.name not in placeholders]
    rewriter = _Rewriter(definition.library.function, frees=branch is not None)
    is_map = datasets.kind(stage) == "Map"
    nodes += rewriter.edit(graph, nodes, _KEY, (number, *(branch or ())), "", is_map)
    rewritten = tf.compat.v1.GraphDef(node=nodes)
    rewritten.library.function.extend(rewriter.called_by(nodes).values())
    rewritten.versions.CopyFrom(definition.versions)
    rewriter.register()
    used = {name for node in nodes for name in node.input}

    def call(key: tf.Tensor, element: Nest) -> Nest:
        here = tf.compat.v1.get_default_graph()
        given = structure.to_tensor_list(wrapper._input_structure, element)
        values = [key, *given, *map(here.capture, function.captured_inputs)]
        names = [_KEY, *(tensor.op.name for tensor in graph.inputs)]
        here.add_to_collection(_KEY, rewriter)  # The graph calls its functions.
        for helper in rewriter.helpers:
            helper.add_to_graph(here)
        mapped = {name: value for name, value in zip(names, values, strict=True) if name in used}
        returned = [tensor.name for tensor in graph.outputs]
        results = tf.graph_util.import_graph_def(rewritten, mapped, returned)
        for result, original in zip(results, graph.outputs, strict=True):
            result.set_shape(original.shape)
        return structure.from_compatible_tensor_list(wrapper.output_structure, results)

    return call


class _Rewriter:
    """Hands a key down through branches, loops and inner datasets, to each draw."""

    def __init__(self, library: Sequence[FunctionDef], frees: bool) -> None:
        self._library = {function.signature.name: function for function in library}
        self._frees = frees
        self._made: list[str] = []
        self.helpers: list[ConcreteFunction] = []

    def register(self) -> None:
        """Makes the edited functions known to TensorFlow, for as long as this object lives."""
        for name in self._made:
            context.context().add_function_def(self._library[name])
        weakref.finalize(self, dataset_graphs.unregister, self._made).atexit = False

    def called_by(self, nodes: Sequence[NodeDef]) -> dict[str, FunctionDef]:
        found: dict[str, FunctionDef] = {}
        for node in nodes:
            for name in {
                node.op,
                *(f.name for f in dataset_graphs.callees(node)),
            } & self._library.keys():
                found[name] = self._library[name]
                found |= self.called_by(found[name].node_def)
        return found

    def edit(
        self,
        graph: tf.Graph,
        nodes: Sequence[NodeDef],
        key: str,
        place: tuple[int, ...],
        port: str,
        takes_chosen: bool = False,
    ) -> list[NodeDef]:
        """Edits `nodes` in place, and returns those to add.

        Args:
            port: What comes between a call's name and the number of its result.
            takes_chosen: Whether draws with seeds of the user's are rewritten too.
        """
        added, renamed = [], {}
        for index, node in enumerate(nodes):
            try:
                op = graph.get_operation_by_name(node.name)
            except KeyError:  # A function has renamed it.
                continue
            here, frees = (*place, index), self._frees and is_free(op)
            is_known = op.type in (draws.STATELESS if self._frees else draws.FUNCTIONS)
            if is_known and (frees or takes_chosen):
                # Ops that had the same seeds, as for an image and its mask, still draw alike.
                named = (*place, *_seeds(op)) if frees else _seeds(op)
                stream = _stream(named if any(_seeds(op)) else here)
                controls = [name for name in node.input if name[0] == "^"]
                specs = map(tf.TensorSpec.from_tensor, op.inputs)
                inputs = [key, *node.input[: len(op.inputs)], *controls]
                node.CopyFrom(self._call(node.name, _twin(op, stream), specs, inputs))
                if port:  # In a function, results go by the names that the op gives them.
                    for n, result in enumerate(op.op_def.output_arg):
                        renamed[f"{node.name}:{result.name}:0"] = f"{node.name}{port}:{n}"
            elif op.type in _SHUFFLES and frees:
                name, stream = f"{node.name}_seeds", _stream(here)
                added.append(self._call(name, _seeds_for(stream), [], [key]))
                node.input[2:4] = [f"{name}{port}:0", f"{name}{port}:1"]
            elif self._frees and any(map(_holds_free, _reached(op))):
                added += self._hand_down(op, node, key, here, port)
        for node in nodes:
            node.input[:] = [renamed.get(name, name) for name in node.input]
        return added

    def _hand_down(
        self, op: tf.Operation, node: NodeDef, key: str, place: tuple[int, ...], port: str
    ) -> list[NodeDef]:
        added, at, salt_at = [], len(op.inputs), None
        types = "Tin" if op.type in _CALLS else "T" if op.type == "While" else "Targuments"
        if op.type in _MAPS:  # Each element is zipped with a number of its own.
            captures = len(node.attr[types].list.type)
            inputs = next(_reached(op)).inputs
            at, salt_at = 1 + captures, len(inputs) - captures
            name, salted = f"{node.name}_salted", _salted(inputs[:salt_at], _stream(place))
            variant = tf.TensorSpec([], tf.variant)
            added.append(self._call(name, salted, [variant], [key, node.input[0]]))
            node.input[0] = f"{name}{port}:0"
        node.input.insert(at, key)
        node.attr[types].list.type.append(tf.int64.as_datatype_enum)
        body = node.attr["body"].func.name if op.type == "While" else None
        if body:
            node.attr["output_shapes"].list.shape.append(_KEY_SPEC.shape.as_proto())
            node.attr.pop("_output_shapes", None)
            node.ClearField("experimental_type")
        for number, (callee, graph) in enumerate(
            zip(dataset_graphs.callees(node), _reached(op), strict=True)
        ):
            function = FunctionDef()
            function.CopyFrom(self._library[callee.name])
            function.attr.pop("_input_shapes", None)
            arguments, inner, salt = function.signature.input_arg, _KEY, None
            argument = type(function.signature).ArgDef
            arguments.append(argument(name=_KEY, type=tf.int64.as_datatype_enum))
            if salt_at is not None:
                salt = argument(name=_SALT, type=tf.int64.as_datatype_enum)
                arguments.insert(salt_at, salt)
                function.ClearField("arg_attr")
                function.ClearField("resource_arg_unique_id")
            elif body:
                salt = arguments[0]  # The loop's counter.
            if callee.name == body:
                function.signature.output_arg.add(name=f"{_KEY}_out", type=arguments[-1].type)
                function.ret[f"{_KEY}_out"] = _KEY
            more = []
            if salt:
                spec, inner = tf.TensorSpec([], tf.as_dtype(salt.type)), f"{_KEY}_mixed:output:0"
                more = [self._call(f"{_KEY}_mixed", mixed, [spec], [_KEY, salt.name])]
            more += self.edit(graph, function.node_def, inner, (*place, number), ":output")
            function.node_def.extend(more)
            callee.name = function.signature.name = f"{callee.name}_keyed{next(_numbers)}"
            self._library[callee.name] = function
            self._made.append(callee.name)
        return added

    def _call(
        self,
        name: str,
        function: Callable[..., Nest],
        specs: Iterator[tf.TensorSpec] | Sequence[tf.TensorSpec],
        inputs: Sequence[str],
    ) -> NodeDef:
        """Returns a node that calls `function` with a key and with tensors of `specs`."""
        helper = tf.function(function, autograph=False).get_concrete_function(_KEY_SPEC, *specs)
        self.helpers.append(helper)
        kind = "Stateful" * helper.function_def.signature.is_stateful + "PartitionedCall"
        node = NodeDef(name=name, op=kind, input=inputs)
        node.attr["f"].func.name = helper.name.decode()
        for attribute, tensors in (("Tin", helper.inputs), ("Tout", helper.outputs)):
            node.attr[attribute].list.type.extend(t.dtype.as_datatype_enum for t in tensors)
        return node


def mixed(key: tf.Tensor, salt: tf.Tensor) -> tf.Tensor:
    """Returns a key that is unrelated to `key`, and to that of any other salt."""
    shifted = key + tf.stack([tf.cast(salt, tf.int64) * 2**30, 0])
    return tf.random.stateless_uniform([2], shifted, 0, 2**62, tf.int64)


def _stream(name: tuple[int, ...]) -> list[int]:
    return [0, hash(name) % 2**22 << 40]


def _twin(op: tf.Operation, stream: list[int]) -> Callable[..., tf.Tensor]:
    attributes = {name: op.get_attr(name) for name in op.node_def.attr}
    names = [each.name for each in op.op_def.input_arg]

    def draw(key: tf.Tensor, *values: tf.Tensor) -> tf.Tensor:
        given = dict(zip(names, values, strict=True))
        return draws.STATELESS[op.type](tf.add(key, stream), **given, **attributes)

    return draw


def _seeds_for(stream: list[int]) -> Callable[[tf.Tensor], list[tf.Tensor]]:
    def seeds(key: tf.Tensor) -> list[tf.Tensor]:
        return list(tf.unstack(tf.random.stateless_uniform([2], key + stream, 1, 2**31, tf.int64)))

    return seeds


def _salted(element: Sequence[tf.Tensor], stream: list[int]) -> Callable[..., tf.Tensor]:
    def zipped(key: tf.Tensor, variant: tf.Tensor) -> tf.Tensor:
        seed, seed2 = _seeds_for(stream)(key)
        salts = tf.raw_ops.RandomDatasetV2(
            seed=seed,
            seed2=seed2,
            seed_generator=tf.raw_ops.DummySeedGenerator(),
            rerandomize_each_iteration=True,
            output_types=[tf.int64],
            output_shapes=[[]],
        )
        return tf.raw_ops.ZipDataset(
            input_datasets=[variant, salts],
            output_types=[*(tensor.dtype for tensor in element), tf.int64],
            output_shapes=[*(tensor.shape for tensor in element), []],
        )

    return zipped


def _reached(op: tf.Operation) -> Iterator[tf.Graph]:
    """Yields the graphs of the functions that an op calls, if it can hand them a key."""
    if op.type in (*_CALLS, "While", *_MAPS):
        for callee in dataset_graphs.callees(op.node_def):
            yield graph_of(callee.name, op.graph)


def graph_of(name: str, caller: tf.Graph) -> tf.Graph | None:
    """Returns the graph of a function that `caller` calls, if Python has one."""
    while not caller._is_function(name):
        if not caller.building_function:
            return None
        caller = caller.outer_graph
    return getattr(caller._get_function(name), "graph", None)


def keyed_graphs(graph: tf.Graph | None) -> Iterator[tf.Graph]:
    """Yields a function's graph, and those to which it can hand a key."""
    if graph is not None:
        yield graph
        for op in graph.get_operations():
            for inner in _reached(op):
                yield from keyed_graphs(inner)


def _holds_free(graph: tf.Graph) -> bool:
    return any(is_free(op) for each in keyed_graphs(graph) for op in each.get_operations())


def _seeds(op: tf.Operation) -> tuple[int, int]:
    if op.type not in _SHUFFLES:
        return op.get_attr("seed"), op.get_attr("seed2")
    first, second = op.inputs[2:4]
    second = second.op.inputs[2] if second.op.type == "SelectV2" else second
    one, other = (-1 if n is None else int(n) for n in map(tf.get_static_value, (first, second)))
    return one, other


def is_free(op: tf.Operation) -> bool:
    """Returns whether an op is a draw or a shuffle for which the user has chosen no seed."""
    if op.type not in (*draws.SEEDED, *_SHUFFLES):
        return False
    seeds = _seeds(op)
    # Under a global seed, TensorFlow numbers the unseeded ops of each graph from 0.
    numbered = random_seed._graph_to_seed_dict.get(op.graph, 0)
    is_numbered = seeds[1] % random_seed._MAXINT32 < numbered
    is_numbered &= seeds[0] != random_seed.DEFAULT_GRAPH_SEED
    return not any(seeds) or (is_numbered and isinstance(op.graph.seed, DefaultSeed))
