"""Random and Bayesian search and pruning, by Optuna.

The trials' own files are the only record. A study is rebuilt from them for each question,
so a killed sweep has nothing else to recover and parallel trials need no database.
"""

import json
import types
from collections.abc import Mapping, Sequence
from typing import Any

from dist_train.errors import UsageError
from dist_train.sweeps.plan import Range

_FIRST_TRIALS = 3  # Finished trials before any is pruned.


def optuna() -> types.ModuleType:
    try:
        import optuna as library
    except ImportError:
        raise UsageError(
            'Random and Bayesian search and pruning need Optuna. Run `pip install ".[search]"` '
            "in a clone of dist_train."
        ) from None
    library.logging.set_verbosity(library.logging.ERROR)
    return library


def suggest(
    space: Mapping[str, Any], method: str, seed: int, trials: Sequence[Mapping[str, Any]], sign: int
) -> dict[str, Any]:
    """Returns the next trial's values. `space` and the result are in stored form."""
    library = optuna()
    spans = {name: _distribution(values) for name, values in space.items()}
    sampler = library.samplers.RandomSampler if method == "random" else library.samplers.TPESampler
    study = library.create_study(sampler=sampler(seed=(seed * 100_003 + len(trials)) % 2**32))
    for trial in trials:
        if trial.get("score") is not None:
            chosen = {
                n: v if isinstance(space[n], dict) else json.dumps(v)
                for n, v in trial["values"].items()
            }
            study.add_trial(
                library.create_trial(
                    params=chosen, distributions=spans, value=sign * trial["score"]
                )
            )
    asked = study.ask(spans).params
    return {
        name: asked[name] if isinstance(space[name], dict) else json.loads(asked[name])
        for name in space
    }


def should_prune(costs: Mapping[int, float], finished: Sequence[Mapping[int, float]]) -> bool:
    """Returns whether a trial's costs by step lag the median of the finished trials'."""
    library = optuna()
    study = library.create_study(pruner=library.pruners.MedianPruner(_FIRST_TRIALS))
    for curve in filter(None, finished):
        study.add_trial(
            library.create_trial(value=min(curve.values()), intermediate_values=dict(curve))
        )
    trial = study.ask()
    for step, cost in costs.items():
        trial.report(cost, step)
    return bool(trial.should_prune())


def _distribution(values: Any) -> Any:
    kinds = optuna().distributions
    if not isinstance(values, dict):
        return kinds.CategoricalDistribution([json.dumps(value) for value in values])
    span = Range(**values)
    whole = isinstance(span.low, int) and isinstance(span.high, int)
    return (kinds.IntDistribution if whole else kinds.FloatDistribution)(
        span.low, span.high, log=span.log
    )
