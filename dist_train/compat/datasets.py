"""Looks inside a `tf.data.Dataset`, and makes it again with some of its parts changed."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_autograph, iterator_ops, structured_function
from tensorflow.python.data.util import structure
from tensorflow.python.ops import script_ops

from dist_train.compat import internals, patching
from dist_train.compat.tensor_types import ConcreteFunction, Nest, SpecNest

_Function = structured_function.StructuredFunctionWrapper
# Constructors keep each argument under its own name, with these exceptions.
_KEPT_AS = {"dataset": "_input_dataset", "options": "_options_attr"}
_KEPT_AS |= {"rerandomize_each_iteration": "_rerandomize"}
_KEEP_BATCHES = ("Cache", "Map", "Options", "Prefetch", "Repeat", "Shuffle", "Skip", "Take")
_IN_MEMORY = ("TensorSlice", "Tensor", "Range")
# Stateful ops that read nothing themselves.
_HARMLESS = {"Assert", "If", "Case", "While", "StatefulPartitionedCall"}
_HARMLESS |= {f"{name}Dataset" for name in _IN_MEMORY}
# The functions that begin a pass over their first argument. The last is a `for` under AutoGraph.
READERS = [(tf.data.Dataset, "__iter__"), (tf.data.Dataset, "reduce")]
READERS += [(tf.data.Dataset, "save"), (tf.data.Dataset, "get_single_element")]
READERS += [(dataset_autograph, "_general_purpose_scan")]
STRATEGY = next(kind for kind in tf.distribute.Strategy.__mro__ if "run" in vars(kind))
AS_ARGUMENT = tf.TypeSpec, "to_tensors"  # Makes a traced function's inputs from an argument.


def kind(dataset: tf.data.Dataset) -> str:
    """Returns the transformation that made a dataset, such as `Map`, `Shuffle` or `Repeat`."""
    name = type(_unwrapped(dataset)).__name__
    return name.strip("_").removeprefix("Parallel").removesuffix("Dataset")


def inputs(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return list(_unwrapped(dataset)._inputs())


def stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Yields a dataset, and every one upstream of it."""
    yield dataset
    for each in inputs(dataset):
        yield from stages(each)


def argument(dataset: tf.data.Dataset, name: str) -> Any:
    """Returns what the transformation was given, such as `buffer_size` or `count`."""
    return getattr(_unwrapped(dataset), _KEPT_AS.get(name, f"_{name}"), None)


def cache_file(dataset: tf.data.Dataset) -> str:
    """Returns the path that `cache` was given.

    It is empty for any other stage, or a cache in memory.
    """
    with tf.init_scope():
        return argument(dataset, "filename").numpy().decode() if kind(dataset) == "Cache" else ""


def is_default(strategy: tf.distribute.Strategy) -> bool:
    return type(strategy).__name__.startswith("_DefaultDistributionStrategy")


def is_symbolic(dataset: tf.data.Dataset) -> bool:
    """Returns whether a dataset was made in a trace, or is an argument of the traced function."""
    return bool(tf.is_symbolic_tensor(dataset._variant_tensor))


def creation_order(made: tf.data.Dataset | tf.data.Iterator) -> int:
    """Returns when an eager dataset or iterator was made, by `variables.clock`."""
    is_dataset = isinstance(made, tf.data.Dataset)
    return int((made._variant_tensor if is_dataset else made._iterator_resource)._id)


def on_reading(note: Callable[[tf.data.Iterator], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `note` before this thread takes an element from an iterator, outside any trace."""

    def read(original: Callable[..., object], iterator: tf.data.Iterator) -> object:
        if tf.executing_eagerly():
            note(iterator)
        return original(iterator)

    return patching.wrapped(iterator_ops.OwnedIterator, "_next_internal", read)


def device(dataset: tf.data.Dataset) -> str:
    return str(dataset._variant_tensor.device)


@contextlib.contextmanager
def eagerly_beside(dataset: tf.data.Dataset) -> Iterator[None]:
    """Runs ops at once, also during a trace, on the host that a dataset cannot leave."""
    with tf.init_scope(), tf.device(device(dataset)):
        yield


def length(dataset: tf.data.Dataset) -> int:
    """Returns `Dataset.cardinality`, also during a trace."""
    with eagerly_beside(dataset):
        return int(dataset.cardinality())


def races(dataset: tf.data.Dataset) -> bool:
    """Returns whether a parallel transformation was allowed to yield in any order."""
    return argument(dataset, "deterministic") in ("false", False)


def is_reseeded(dataset: tf.data.Dataset) -> bool:
    """Returns whether a shuffle, or `Dataset.random`, draws anew whenever it is iterated."""
    if kind(dataset) == "Shuffle":
        return argument(dataset, "reshuffle_each_iteration") is not False
    return kind(dataset) == "Random" and bool(argument(dataset, "rerandomize_each_iteration"))


def shuffle_seeds(dataset: tf.data.Dataset) -> tuple[int, int]:
    """Returns a shuffle's two seeds, which are zeros if the user gave none."""
    return int(dataset._seed), int(dataset._seed2)


def skip_orders(stage: tf.data.Dataset, count: int) -> None:
    """Uses up the seeds of a shuffle's next passes. An iterator takes them before it reads."""
    with eagerly_beside(stage):
        for _ in range(count):
            iterator = tf.raw_ops.AnonymousIteratorV3(**stage._flat_structure)
            tf.raw_ops.MakeIterator(dataset=stage._variant_tensor, iterator=iterator)


def functions(dataset: tf.data.Dataset) -> list[ConcreteFunction]:
    """Returns the concrete functions that a transformation calls."""
    return [each.function for each in _unwrapped(dataset)._functions()]


def written_variables(stage: tf.data.Dataset) -> list[tf.Variable]:
    """Returns the variables that a stage's functions change, such as a random layer's seed."""
    found = []
    for function in functions(stage):
        written = set(map(id, internals.written_handles(function)))
        used = (reference() for reference in function.graph._weak_variables)
        for variable in (variable for variable in used if variable is not None):
            copies = getattr(variable, "values", [variable])
            found += [each for each in copies if id(each.handle) in written]
    return found


def written_tables(stage: tf.data.Dataset) -> list[tuple[tf.Tensor, tf.DType, tf.DType]]:
    """Returns the handle of each table that a stage inserts into, with its two types."""
    found = []
    for function in functions(stage):
        outside = {id(inner): outer for outer, inner in function.graph.captures}
        for op in function.graph.get_operations():
            if op.type == "LookupTableInsertV2" and id(op.inputs[0]) in outside:
                found.append((outside[id(op.inputs[0])], op.inputs[1].dtype, op.inputs[2].dtype))
    return found


def python_code(nodes: Iterable[tf.compat.v1.NodeDef]) -> list[object]:
    """Returns the Python functions that some ops call.

    For `from_generator` it returns the dict of attributes that holds the user's callable.
    """
    found: list[object] = []
    for token in (node.attr["token"].s.decode() for node in nodes if "PyFunc" in node.op):
        function = script_ops._py_funcs._funcs.get(token)
        if isinstance(function, script_ops.EagerFunc):
            function = function._func
        owner = getattr(getattr(function, "__wrapped__", None), "__self__", None)
        found.append(
            vars(owner) if isinstance(owner, tf.data.Dataset._GeneratorState) else function
        )
    return found


class _EquivalentDataset(tf.data.Dataset):
    """Another graph for the elements of `original`, which `stages` goes on to inspect."""

    def __init__(self, original: tf.data.Dataset, variant: tf.Tensor) -> None:
        self._original = original
        super().__init__(variant)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._original]

    @property
    def element_spec(self) -> SpecNest:
        return self._original.element_spec


def standing_for(original: tf.data.Dataset, variant: tf.Tensor) -> tf.data.Dataset:
    """Wraps the result of a dataset op that gives the same elements as `original`."""
    return _EquivalentDataset(original, variant)


def rewritten(dataset: tf.data.Dataset, given: tf.data.Options) -> tf.data.Dataset:
    """Applies the graph rewrites that an iterator would, such as making a plain `map` parallel.

    The elements keep their order, whatever the user's options allow. No `prefetch` is added.
    """
    options = tf.data.Options()
    options._from_proto(given._to_proto())  # `merge` would share their nested, frozen parts.
    options.deterministic = True
    options.experimental_optimization.inject_prefetch = False
    # `with_options` would warn of each option that is overridden.
    serialized, form = options._to_proto().SerializeToString(), dataset._flat_structure
    variant = tf.raw_ops.OptionsDataset(
        input_dataset=dataset._variant_tensor, serialized_options=serialized, **form
    )
    variant = tf.raw_ops.FinalizeDataset(input_dataset=variant, **form)
    return standing_for(dataset, variant)


def batched_spec(spec: tf.TypeSpec, rows: int | None) -> tf.TypeSpec:
    """Returns the spec of a batch of such elements, which may be ragged or sparse."""
    return spec._batch(rows)


def is_spec_of_none(spec: object) -> bool:
    return isinstance(spec, type(structure.type_spec_from_value(None)))


def is_constant(stage: tf.data.Dataset) -> bool:
    """Returns whether a stage is free of files, variables and Python code, which may change."""
    if not inputs(stage):
        holds_tensors = all(
            isinstance(s, tf.TensorSpec) for s in tf.nest.flatten(stage.element_spec)
        )
        return kind(stage) in _IN_MEMORY and holds_tensors
    captured = (tensor for function in functions(stage) for tensor in function.captured_inputs)
    operations = (op for each in functions(stage) for op in internals.operations(each.graph))
    return all(tensor.dtype not in (tf.resource, tf.variant) for tensor in captured) and all(
        op.type in _HARMLESS or not op.op_def.is_stateful for op in operations
    )


def remade(
    dataset: tf.data.Dataset, sources: list[tf.data.Dataset], **changes: tf.Tensor
) -> tf.data.Dataset:
    """Applies a stage's transformation to `sources`, in a fixed order.

    The user's functions are not traced again.
    """
    dataset = _unwrapped(dataset)
    replaced: dict[int, list[tf.data.Dataset]] = {}  # A zip may read one dataset twice.
    for old, new in zip(inputs(dataset), sources, strict=True):
        replaced.setdefault(id(old), []).append(new)

    def again(value: object) -> object:
        if waiting := replaced.get(id(value)):
            return waiting.pop(0) if len(waiting) > 1 else waiting[0]
        return _caller(value) if isinstance(value, _Function) else value

    arguments = {}
    for name, parameter in inspect.signature(type(dataset)).parameters.items():
        value = True if name == "deterministic" else argument(dataset, name)
        if value is not None or parameter.default is parameter.empty:
            arguments[name] = tf.nest.map_structure(again, value)
    if kind(dataset) == "Prefetch":  # TensorFlow 2.20 takes no tensor for it.
        arguments["buffer_size"] = int(arguments["buffer_size"])
    return type(dataset)(**arguments | changes)


def _unwrapped(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns the dataset that does the work for a file reader such as `TFRecordDataset`."""
    return getattr(dataset, "_impl", dataset)


def _caller(wrapper: structured_function.StructuredFunctionWrapper) -> Callable[..., Nest]:
    def call(*parts: Nest) -> Nest:
        unpacked = structured_function._should_unpack(wrapper._input_structure)
        given = structure.to_tensor_list(wrapper._input_structure, parts if unpacked else parts[0])
        results = wrapper.function(*given)
        return structure.from_compatible_tensor_list(wrapper.output_structure, results)

    return tf.autograph.experimental.do_not_convert(call)


def ends_in_batch(dataset: tf.data.Dataset) -> bool:
    """Returns whether a dataset's last change of grouping was to batch it."""
    while True:
        name = kind(dataset).lower()
        if "batch" in name:
            return "unbatch" not in name
        if "groupbywindow" in name:  # As in bucket_by_sequence_length.
            return True
        if not inputs(dataset) or any(word in name for word in ("flatmap", "interleave", "window")):
            return False
        dataset = inputs(dataset)[0]


def last_batch_size(dataset: tf.data.Dataset) -> int | None:
    """Returns a dataset's batch size, if no stage after its `batch` changes the batches."""
    while kind(dataset) in _KEEP_BATCHES:
        dataset = inputs(dataset)[0]
    is_batch = kind(dataset) in ("Batch", "PaddedBatch")
    return int(argument(dataset, "batch_size")) if is_batch else None


def rows_of_every_batch(dataset: tf.data.Dataset) -> int | None:
    """Returns a dataset's batch size, if its stages show that no batch is short."""
    while kind(dataset) in _KEEP_BATCHES and kind(dataset) != "Map":
        dataset = inputs(dataset)[0]
    if kind(dataset) != "Batch":
        return None
    size, count = int(argument(dataset, "batch_size")), int(inputs(dataset)[0].cardinality())
    return size if size == 1 or (count > 0 and count % size == 0) else None


def operations(dataset: tf.data.Dataset) -> set[str]:
    """Returns the kinds of op in a pipeline, in the pipelines that it captures too."""
    serialized = dataset._as_serialized_graph(
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE
    )
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    return {
        node.op
        for nodes in (graph.node, *(f.node_def for f in graph.library.function))
        for node in nodes
    }


def calls_python(dataset: tf.data.Dataset) -> bool:
    return any("PyFunc" in kind for kind in operations(dataset))
