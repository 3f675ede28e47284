"""Which point to try next. It is a function of the journal, so a resumed search needs no saved sampler."""

import math
import random
from collections.abc import Iterable
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from hla_vit.search.journal import Trial
from hla_vit.search.spaces import Space
from hla_vit.search.status import Status

RANDOM_TRIALS = 8


def suggest(space: Space, trials: Iterable[Trial], seed: int) -> dict[str, Any]:
    """A point that none of `trials` has. The space must not be exhausted."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    trials = list(trials)
    seed = (seed + 7919 * len(trials)) % 2**32
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
    )
    study.add_trials(evidence for trial in trials if (evidence := _evidence(space, trial)))
    point = study.ask(space).params
    if not (grid := _Grid.of(space)):
        return point
    tried = {grid.number_of(trial.changes) for trial in trials}
    number = grid.number_of(point)
    if number not in tried:
        return point
    chance = random.Random(seed)
    while number in tried and len(tried) < grid.size:
        number = chance.randrange(grid.size)
    return grid.point(number)


def is_exhausted(space: Space, trials: Iterable[Trial]) -> bool:
    grid = _Grid.of(space)
    return grid is not None and len({grid.number_of(trial.changes) for trial in trials}) == grid.size


def _evidence(space: Space, trial: Trial) -> FrozenTrial | None:
    """What a trial says about its settings. One that failed through its node or disk says nothing."""
    point: dict[str, Any] = {"params": {name: trial.changes[name] for name in space}, "distributions": space}
    if trial.status is Status.FINISHED:
        return create_trial(value=trial.score, **point)
    if trial.status is Status.STOPPED:
        reached = {round(100 * trial.step / trial.total_steps): trial.score}
        return create_trial(state=TrialState.PRUNED, intermediate_values=reached, **point)
    if trial.status is Status.DIVERGED or trial.settings_at_fault:
        return create_trial(value=0, **point)
    return None


class _Axis:
    """Numbers the values of a list, or of a range with steps."""

    def __init__(self, distribution: BaseDistribution) -> None:
        self.distribution: Any = distribution
        self.is_list = isinstance(distribution, CategoricalDistribution)
        if isinstance(distribution, CategoricalDistribution):
            self.size: float = len(distribution.choices)
        elif distribution.single():
            self.size = 1
        elif isinstance(distribution, IntDistribution | FloatDistribution) and distribution.step:
            self.size = round((distribution.high - distribution.low) / distribution.step) + 1
        else:
            self.size = math.inf

    def index_of(self, value: Any) -> int:
        if self.is_list:
            return self.distribution.choices.index(value)
        return round((value - self.distribution.low) / (self.distribution.step or 1))

    def value(self, index: int) -> Any:
        if self.is_list:
            return self.distribution.choices[index]
        return min(self.distribution.low + index * (self.distribution.step or 0), self.distribution.high)


class _Grid:
    """Numbers the points of a finite space, without listing them."""

    def __init__(self, axes: dict[str, _Axis]) -> None:
        self.axes = axes
        self.size = math.prod(int(axis.size) for axis in axes.values())

    @classmethod
    def of(cls, space: Space) -> "_Grid | None":
        axes = {name: _Axis(distribution) for name, distribution in space.items()}
        return None if any(axis.size == math.inf for axis in axes.values()) else cls(axes)

    def number_of(self, point: dict[str, Any]) -> int:
        number = 0
        for name, axis in reversed(self.axes.items()):
            number = number * int(axis.size) + axis.index_of(point[name])
        return number

    def point(self, number: int) -> dict[str, Any]:
        point = {}
        for name, axis in self.axes.items():
            number, index = divmod(number, int(axis.size))
            point[name] = axis.value(index)
        return point
