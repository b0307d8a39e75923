"""Gives new seeds to the unseeded random ops in a dataset's serialized graph.

Under a global seed, TensorFlow numbers the unseeded ops of each function from 0, and starts them
afresh for each iterator. So two functions draw alike, and each pass repeats the last. `keyed_draws`
mends that where it can hand an op a key. This module reaches every other op, but its seeds are
constants, so each pass needs a copy of the graph. A *free* draw is as defined there.
"""

import gc
import itertools
from collections.abc import Iterable, Iterator, Mapping

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.framework import random_seed

from dist_train.compat import dataset_graphs, datasets, draws, keyed_draws
from dist_train.compat.tensor_types import ConcreteFunction

_Seeds = tuple[int, int]


def has_free_draws(stage: tf.data.Dataset) -> bool:
    """Returns whether a stage may draw freely, at any depth or in a dataset that it holds."""
    graphs = _graphs(datasets.functions(stage)).values()
    return bool(_held_draws(stage)) or any(map(_free_ops, graphs))


def has_seeded_draws(stage: tf.data.Dataset, only_nested: bool) -> bool:
    """Returns whether a stage draws with a seed of the user's, at any depth.

    Args:
        only_nested: Whether to leave out the draws at the top of the stage's own functions.
    """
    functions = datasets.functions(stage)
    tops = [each.graph for each in functions] if only_nested else []
    every = (op for graph in _graphs(functions).values() for op in graph.get_operations())
    found = [op for op in every if op.type in draws.SEEDED]
    found = [op for op in found if not (op.graph in tops and op.type in draws.STATELESS)]
    held = [node for node in dataset_graphs.hidden_in(stage).held if node.op in draws.SEEDED]
    return not all(map(keyed_draws.is_free, found)) or len(held) > len(_seemingly_free(held))


def takes_keys(stage: tf.data.Dataset) -> bool:
    """Returns whether `keyed_draws.keyed` reaches every free draw of a stage."""
    functions = datasets.functions(stage)
    reached = {id(graph) for each in functions for graph in keyed_draws.keyed_graphs(each.graph)}
    others = (graph for graph in _graphs(functions).values() if id(graph) not in reached)
    kinds = {op.type for graph in _graphs(functions).values() for op in _free_ops(graph)}
    is_stateless = kinds & draws.SEEDED <= draws.STATELESS.keys()
    return is_stateless and not _held_draws(stage) and not any(map(_free_ops, others))


def draw_alike(stages: Iterable[tf.data.Dataset]) -> bool:
    """Returns whether two functions of some stages have free draws with the same seeds."""
    graphs: dict[str, tf.Graph] = {}
    seeds: list[_Seeds] = []
    for stage in {id(stage): stage for stage in stages}.values():
        graphs |= _graphs(datasets.functions(stage))
        seeds += map(_seeds, _held_draws(stage))
    for graph in graphs.values():
        seeds += {_seeds(op.node_def) for op in _free_ops(graph) if op.type in draws.SEEDED}
    seeds = [each for each in seeds if any(each)]
    return len(set(seeds)) < len(seeds)


def reseed(traced: Mapping[str, tf.Graph], seed: int | None, salt: int, graph: GraphDef) -> None:
    """Edits a dataset's `graph` so that its free draws are independent.

    Draws before a cache must be the same whichever reader fills it. So they keep their seeds,
    moved on by `salt`, and further if an earlier function has the same. The others take `seed`, if
    one is given.

    Args:
        traced: From `traced_graphs`. They tell a seed of the user's from TensorFlow's numbering.
    """
    traced = {**traced, **{copy: traced[n] for copy, n in _part_uses(graph).items() if n in traced}}
    library = {function.signature.name: function for function in graph.library.function}
    upstream = dataset_graphs.before_caches(graph)
    cached = _called((node for node in graph.node if node.name in upstream), library)
    taken: set[_Seeds] = set()
    for number, (name, function) in enumerate(_called(graph.node, library).items(), 1):
        nodes = _free_nodes(function, traced.get(name))
        if name in cached:
            nodes = [node for node in nodes if node.op in draws.SEEDED and any(_seeds(node))]
            own = set(map(_seeds, nodes))
            for node in nodes:
                is_taken = _seeds(node) in taken
                node.attr["seed2"].i += (salt << 44) + (number << 32 if is_taken else 0)
            taken |= own
        elif seed is not None:
            for index, node in enumerate(nodes):
                _set_seeds(function, node, seed, (number << 32) + 2 * index)
    if seed is not None:
        for node in itertools.chain(graph.node, *(each.node_def for each in library.values())):
            if "deterministic" in node.attr:
                node.attr["deterministic"].s = b"true"


def _part_uses(graph: GraphDef) -> dict[str, str]:
    """Gives a copy to each later use of a function that draws. Returns the copies' originals."""
    library = {function.signature.name: function for function in graph.library.function}
    copies: dict[str, str] = {}
    used: set[str] = set()
    for number, node in enumerate(graph.node):
        called = _called([node], library)
        inner = (each.op for function in called.values() for each in function.node_def)
        if used & called.keys() and any(kind in draws.SEEDED for kind in inner):
            renamed = {name: f"{name}_use{number}" for name in called}
            nodes = [node]
            for name, function in called.items():
                (copy := graph.library.function.add()).CopyFrom(function)
                copy.signature.name, copies[renamed[name]] = renamed[name], name
                nodes += copy.node_def
            for each in nodes:
                each.op = renamed.get(each.op, each.op)
                for callee in dataset_graphs.callees(each):
                    callee.name = renamed.get(callee.name, callee.name)
        used |= called.keys()
    return copies


def _set_seeds(function: FunctionDef, node: NodeDef, seed: int, seed2: int) -> None:
    if node.op in draws.SEEDED:
        node.attr["seed"].i, node.attr["seed2"].i = seed, seed2
        return
    # A shuffle is made anew in each call of its function, so it draws its two seeds.
    bounds = []
    for name, value in (("shape", []), ("least", 1), ("most", 2**31)):
        constant = function.node_def.add(name=f"{node.name}_{name}", op="Const")
        constant.attr["dtype"].type = tf.int64.as_datatype_enum
        constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))
        bounds.append(f"{constant.name}:output:0")
    for n in range(2):
        draw = function.node_def.add(name=f"{node.name}_{n}", op="RandomUniformInt", input=bounds)
        draw.attr["T"].type = draw.attr["Tout"].type = tf.int64.as_datatype_enum
        draw.attr["seed"].i, draw.attr["seed2"].i = seed, seed2 + n
        node.input[2 + n] = f"{draw.name}:output:0"


def _called(nodes: Iterable[NodeDef], library: Mapping[str, FunctionDef]) -> dict[str, FunctionDef]:
    """Returns the functions that `nodes` call at any depth, in the order of their first calls."""
    found: dict[str, FunctionDef] = {}
    for node in nodes:
        for name in (node.op, *(each.name for each in dataset_graphs.callees(node))):
            if name in library and name not in found:
                found |= {name: library[name]} | _called(library[name].node_def, library)
    return found


def traced_graphs(dataset: tf.data.Dataset) -> dict[str, tf.Graph]:
    """Returns the graphs of a dataset's functions by name, as far as Python still has them."""
    stages = list(datasets.stages(dataset))
    functions = [function for stage in stages for function in datasets.functions(stage)]
    if any(map(_held_draws, stages)):  # No attribute leads to the functions of a held dataset.
        wrappers = (each for each in gc.get_objects() if type(each) is StructuredFunctionWrapper)
        functions += [each.function for each in wrappers if hasattr(each, "_function")]
    return _graphs(functions)


def _graphs(functions: Iterable[ConcreteFunction]) -> dict[str, tf.Graph]:
    """Returns the graphs of some functions, and of those that they call, by name."""
    found: dict[str, tf.Graph] = {}
    waiting = [(function.name.decode(), function.graph) for function in functions]
    while waiting:
        name, graph = waiting.pop()
        if name not in found and graph is not None:
            found[name] = graph
            waiting += _callees(graph)
    return found


def _callees(graph: tf.Graph) -> Iterator[tuple[str, tf.Graph | None]]:
    for op in graph.get_operations():
        if not any("func" in attribute.type for attribute in op.op_def.attr):
            continue  # `node_def` copies a constant's value.
        for callee in dataset_graphs.callees(op.node_def):
            yield callee.name, keyed_draws.graph_of(callee.name, graph)


def _free_ops(graph: tf.Graph) -> list[tf.Operation]:
    return list(filter(keyed_draws.is_free, graph.get_operations()))


def _free_nodes(function: FunctionDef, graph: tf.Graph | None) -> list[NodeDef]:
    if graph is None:
        return _seemingly_free(function.node_def)
    names = {op.name for op in _free_ops(graph)}
    return [node for node in function.node_def if node.name in names]


def _held_draws(stage: tf.data.Dataset) -> list[NodeDef]:
    return _seemingly_free(dataset_graphs.hidden_in(stage).held)


def _seemingly_free(nodes: Iterable[NodeDef]) -> list[NodeDef]:
    """Returns the draws that have no seeds, or seeds that TensorFlow could have numbered."""
    found = [node for node in nodes if node.op in draws.SEEDED]
    numbers = range(len(found) if keyed_draws.is_seed_default() else 0)
    return [
        node
        for node in found
        if not any(_seeds(node)) or _seeds(node)[1] % random_seed._MAXINT32 in numbers
    ]


def _seeds(node: NodeDef) -> _Seeds:
    return node.attr["seed"].i, node.attr["seed2"].i
