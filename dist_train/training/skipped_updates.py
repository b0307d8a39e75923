"""Says what share of a run's updates was skipped because it was not finite."""

import math

import keras


def describe(skipped: int, updates: int) -> str:
    share = 100 * skipped / updates
    return f"{skipped} of {updates} updates ({share:.3g}%) were not finite, and were skipped"


def routine_count(scaler: keras.optimizers.LossScaleOptimizer | None, updates: int) -> int:
    """Returns how many of a run's first `updates` a loss scale can skip while all is well.

    Each skip halves the scale. A healthy scale falls from its first value to no less than 1, and
    falls once more for each time that it has been doubled.
    """
    if scaler is None:
        return 0
    settling = max(0, math.ceil(math.log2(scaler.initial_scale)))
    return int(settling + updates // scaler.dynamic_growth_steps)
