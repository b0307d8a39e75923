"""Pins each private name, so that an upgrade fails here first and says what moved."""

import ast
import contextlib
import re
from unittest import mock

import keras
import pytest
import tensorflow as tf
from processes import ROOT

from dist_train.compat import collectives, datasets, internals, xla

pytestmark = pytest.mark.core


def private_uses(path):
    """Imports of other projects' inner modules, and underscored attributes and names."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            yield from filter(re.compile(r"keras\.src|tensorflow\.|jax\._src").match, names)
        elif isinstance(node, ast.Attribute) and re.match(r"_[a-z]|__internal__", node.attr):
            yield node.attr
        elif isinstance(node, ast.Constant) and re.fullmatch(r"_[a-z]\w*_?", str(node.value)):
            yield node.value


def test_no_module_outside_compat_uses_private_names():
    sources = [p for p in (ROOT / "dist_train").rglob("*.py") if p.parent.name != "compat"]
    defined = r"def (_\w+)|\b(?:self|opened|mapped)\.(_\w+)(?=[^=\n]* = )|^ +(_\w+): "
    text = "".join(path.read_text() for path in sources)
    ours = {"".join(groups) for groups in re.findall(defined, text, re.MULTILINE)}
    ours |= {"_replace", "_make", "_fields", "_asdict"}  # Of named tuples, which document them.
    ours |= {"_loss", "_mask"}  # The ends of a score's name, and of an op's public attributes.
    ours |= {"_exit"}  # A documented function of `os`.
    ours |= {"_getframe", "_abc_"}  # Python's own: a documented function, and what `ABC` adds.
    found = {(path.name, name) for path in sources for name in private_uses(path)}
    assert not {pair for pair in found if pair[1] not in ours}


def test_seed_states_are_known_by_name():
    names = []

    def note(create, **options):
        names.append(options["name"])
        return create(**options)

    with tf.variable_creator_scope(note):
        keras.random.SeedGenerator(1), tf.random.Generator.from_seed(1)
    assert tuple(names) == internals.SEED_STATE_NAMES


def test_a_graph_can_have_its_own_seed():
    def draw(seed):
        def traced():
            internals.seed_graph(seed)
            return tf.random.uniform([])

        return tf.function(traced, autograph=False)()

    assert draw(1) != draw(2)


def test_determinism_is_off_by_default():
    assert not internals.is_deterministic()


def test_called_graphs():
    graph = tf.function(lambda x: tf.cond(x > 0, lambda: tf.sin(x), lambda: x))
    inner = internals.called_graphs(graph.get_concrete_function(tf.ones([])).graph)
    assert "Sin" in {op.type for each in inner for op in each.get_operations()}


def test_the_attributes_of_modules_and_optimizers():
    module, optimizer = tf.Module(), keras.optimizers.Adam()
    module.weight = weight = keras.Variable(1.0)
    optimizer.build([weight])
    assert internals.attributes(module)["weight"] is weight
    assert not any(name.startswith("_self") for name in internals.attributes(module))
    assert [len(slots) for slots in internals.slot_lists(optimizer).values()] == [1, 1]


def test_masks():
    assert internals.get_mask(
        keras.layers.Embedding(3, 1, mask_zero=True)(tf.constant([[1, 0]]))
    ).numpy().tolist() == [[True, False]]
    steps = tf.constant([[[1.0], [9.0]]])
    internals.set_mask(steps, tf.constant([[True, False]]))
    assert keras.layers.GlobalAveragePooling1D()(steps) == 1


def test_added_losses_and_sublayers():
    inner = keras.layers.ActivityRegularization(l1=1.0)
    model = keras.Sequential([inner, keras.layers.Dense(1, kernel_regularizer="l2")])
    model(tf.constant([[3.0]]))
    assert inner in internals.sublayers(model)
    assert internals.take_added_losses(model) == {(id(inner), 0): 3}
    assert not internals.take_added_losses(model)


def test_the_default_seed_generator():
    def draw():
        with internals.default_seed_generator(keras.random.SeedGenerator(1)):
            return keras.random.normal([])

    assert draw() == draw() != keras.random.normal([])


def test_autograph_within_a_plain_trace():
    def sign(x):
        if x > 0:
            return 1
        return -1

    assert tf.function(internals.with_autograph(sign), autograph=False)(tf.constant(-2)) == -1


def test_a_function_takes_another_copy_of_a_distributed_variable():
    with tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"]).scope():
        variable = tf.Variable(1.0)
    first, second = variable.values
    second.assign(5.0)
    function = tf.function(lambda x: x * first).get_concrete_function(tf.TensorSpec([]))
    assert internals.distributed_variable(*function.captured_inputs) is variable
    assert internals.distributed_variable(tf.Variable(1.0).handle) is None
    assert internals.call_capturing(function, [tf.constant(2.0)], [second.handle]) == 10
    assert function(tf.constant(2.0)) == 2


def test_written_handles():
    read, written = tf.Variable(1.0), tf.Variable(1.0)
    (handle,) = internals.written_handles(
        tf.function(lambda x: written.assign(read + x)).get_concrete_function(tf.ones([]))
    )
    assert handle is written.handle


def test_optimizers():
    variable, stand_in, schedule = (
        keras.Variable(1.0),
        keras.Variable(1.0),
        keras.optimizers.schedules.CosineDecay(1, 9),
    )
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([variable])
    internals.share_decay_exclusion(optimizer, variable, stand_in)
    optimizer.apply([tf.zeros([])], [stand_in])
    assert stand_in.numpy() == 1
    assert internals.optimized_variables(optimizer)[0] is stand_in
    assert internals.learning_rate_source(optimizer) is schedule
    before = optimizer._distribution_strategy
    with (
        collectives.local_updates([optimizer]),
        mock.patch.object(before.extended, "update") as spy,
    ):
        optimizer.apply([tf.zeros([])], [stand_in])
    assert not spy.called and optimizer._distribution_strategy is before


def test_datasets():
    numbers = tf.data.Dataset.range(4)
    pipelines = (
        numbers,
        numbers.batch(2).map(tf.abs),
        numbers.padded_batch(2),
        numbers.batch(2).unbatch(),
    )
    assert list(map(datasets.ends_in_batch, pipelines)) == [False, True, True, False]
    assert "Abs" in datasets.operations(pipelines[1])


def test_which_stages_are_constant():
    numbers, variable = tf.data.Dataset.range(2), tf.Variable(1, dtype=tf.int64)
    plain = numbers.map(lambda n: tf.cond(n > 0, lambda: n, lambda: -n))
    nested = numbers.map(lambda n: tf.cond(n > 0, tf.timestamp, lambda: tf.zeros([], tf.float64)))
    stages = numbers, plain, nested, numbers.map(lambda n: n + variable)
    assert list(map(datasets.is_constant, stages)) == [True, True, False, False]
    assert not datasets.is_constant(tf.data.TextLineDataset("lines.txt"))


def test_a_function_can_be_called_on_flat_tensors():
    iterator, variable = iter(tf.data.Dataset.range(3, 5)), tf.Variable(2, dtype=tf.int64)
    concrete = tf.function(lambda given: [next(given) * variable]).get_concrete_function(iterator)
    handles = tf.nest.flatten(iterator, expand_composites=True)
    assert internals.call_flat(concrete, handles) == [6]


def test_grappler_can_be_left_out_of_one_call():
    # Grappler drops the factors, whose product is 1. As traced, the first one overflows.
    scaled = tf.function(lambda x: x * 2.0**100 * 2.0**-100)
    large = tf.constant(2.0**100)
    with internals.without_grappler():
        assert tf.math.is_inf(scaled(large))
    assert scaled(large) == large


def test_traces_get_names_that_no_tensor_moves():
    def number():
        with xla.stable_names("evaluation"):
            return int(tf.function(lambda: 1).get_concrete_function().name.rpartition(b"_")[2])

    number()  # A process's first trace takes one more number.
    first = number()
    tf.function(lambda: tf.ones([])).get_concrete_function()
    assert number() - first == 2 * 10**12


def test_custom_gradients():
    names, before = [], set(internals.ops._gradient_registry.list())
    with internals.recording_custom_gradients(names):
        identity = tf.custom_gradient(lambda x: (x, lambda dy: dy))
        tf.function(identity).get_concrete_function(tf.ones([]))
        # TensorFlow 2.22 keeps the one above with its graph, and 2.20 registers it like this.
        tf.RegisterGradient("CustomGradient-test")(lambda op, dy: dy)
    assert "CustomGradient-test" in names
    internals.forget_custom_gradients(names)
    assert set(internals.ops._gradient_registry.list()) == before


def test_ops_can_share_a_stack_trace():
    def lines(shared):
        with tf.Graph().as_default(), shared:
            first = tf.constant(1)
            second = tf.constant(2)
        return {tuple(frame.lineno for frame in t.op.traceback) for t in (first, second)}

    assert len(lines(internals.one_stack_trace())) == 1
    assert len(lines(contextlib.nullcontext())) == 2


def test_a_function_can_stay_a_call():
    def runs(attributes):
        inner = tf.function(tf.sin, experimental_attributes=attributes)
        outer = tf.function(lambda x: inner(x) + 1)
        with internals.context.collect_graphs() as graphs:
            outer(tf.ones([]))
        return {node.op for node in graphs[-1].node}

    assert "PartitionedCall" in runs(internals.NOT_INLINED) - runs({})
