"""How a tensor depends on the examples of a batch, and how sums over them may be combined.

A batch may be cut where every result is a sum over examples, times factors that the pieces can
account for. Those factors are kept as a product of symbols, the `Scale`. The number of examples
is one symbol, and each distinct sum over examples is another. So a mean is `sum / COUNT`, and a
masked mean is `sum / mask's sum`.
"""

import collections
import dataclasses
import enum
from collections.abc import Hashable

import tensorflow as tf

Scale = frozenset[tuple[Hashable, int]]  # Each symbol with its power.

COUNT = "the number of examples"
SOME_SUM = "a sum that is not told from others"  # It can never cancel.
UPSTREAM = "the factor on a gradient"  # A custom gradient that passes it on is linear.
ONE: Scale = frozenset()
MEAN_SCALE: Scale = frozenset({(SOME_SUM, 1), (COUNT, -1)})


class Kind(enum.Enum):
    SHARED = enum.auto()  # It has no axis of examples. It is its scale times a constant.
    ROWS = enum.auto()  # Each slice along one axis is its scale times a function of one example.
    POSITIONS = enum.auto()  # Rows that hold their own position along that axis.
    COORDINATES = enum.auto()  # The same in the first column, as `gather_nd` takes them.
    EXAMPLE = enum.auto()  # A function of one example, in a loop over the examples.
    EXAMPLES = enum.auto()  # A `TensorArray` with an element for each example.
    MAX = enum.auto()  # The largest value over the examples.
    MIN = enum.auto()
    STATE = enum.auto()  # A variable's value before the pass, plus its scale times a constant.
    HANDLE = enum.auto()  # A variable's handle.
    MIXED = enum.auto()  # Nothing is known.


@dataclasses.dataclass(frozen=True)
class Flow:
    """What is known of one tensor.

    Attributes:
        layout: For rows, how many times the batch is repeated along their axis, as by joining
            two batches. For selected rows it is the op that selected them. `None`: any layout
            will do, since all rows are alike or are drawn alike.
        extent: For positions, the length of the axis that they index.
        variable: For a state, a handle or an extreme that includes a state, the variable's `id`.
        is_zero: Whether the tensor, or what has been added to a state, is zero.
        is_held: Whether it depends on a part of a loss that was taken out as a term of its own.
        cause: The op that first combined examples, to name in a message.
        is_differentiable: Whether a gradient can flow from it to a variable.
    """

    kind: Kind
    scale: Scale = ONE
    layout: Hashable = None
    extent: int | None = None
    variable: int | None = None
    is_zero: bool = False
    is_held: bool = False
    cause: tf.Operation | None = dataclasses.field(default=None, compare=False)
    is_differentiable: bool = dataclasses.field(default=False, compare=False)

    @property
    def is_constant(self) -> bool:
        """Returns whether it is the same for every batch of every size."""
        return self.kind is Kind.SHARED and not self.scale


CONSTANT = Flow(Kind.SHARED)


def power(symbol: Hashable, exponent: int = 1) -> Scale:
    return frozenset({(symbol, exponent)})


def inverse(scale: Scale) -> Scale:
    return frozenset((symbol, -exponent) for symbol, exponent in scale)


def product(*scales: Scale) -> Scale:
    powers: collections.Counter[Hashable] = collections.Counter()
    for scale in scales:
        powers.update(dict(scale))
    return frozenset(pair for pair in powers.items() if pair[1])


def sums_in(scale: Scale) -> list[Hashable]:
    """Returns the sums over examples that a scale multiplies by, each as often as it does."""
    sums = (pair for pair in scale if pair[0] not in (COUNT, UPSTREAM))
    return [symbol for symbol, exponent in sums for _ in range(exponent)]


def divisor(scale: Scale) -> Scale | None:
    """Returns what a sum over examples is multiplied by in `scale`, or `None` if it is not one sum.

    A constant is the mean of itself, so its factor is 1 / COUNT.
    """
    found = sums_in(scale) or [COUNT]
    return product(scale, power(found[0], -1)) if len(found) == 1 else None


def anonymous(scale: Scale) -> Scale | None:
    """Returns the scale of a linear function of a shared tensor that has `scale`."""
    factor = divisor(scale)
    if not sums_in(scale):
        return scale
    return None if factor is None else product(factor, power(SOME_SUM))


def added(scales: set[Scale]) -> Scale | None:
    """Returns the scale of a sum of shared tensors, or `None` if they add up in different ways."""
    if len(scales) == 1:
        return anonymous(next(iter(scales)))
    factor, *others = set(map(divisor, scales))
    return None if others or factor is None else product(factor, power(SOME_SUM))
