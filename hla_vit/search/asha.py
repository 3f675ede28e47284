"""Asynchronous successive halving, as a function of the trials' curves and so of the journal."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from hla_vit.search.journal import Trial

VALIDATIONS = 10
"""For each trial, evenly spaced; rungs lie on them."""


@dataclass(frozen=True)
class Asha:
    warmup: float
    """The fraction of a run that warms up; the first rung lies beyond it."""
    keep_one_in: int = 3

    @property
    def rungs(self) -> list[float]:
        """As fractions of a trial's steps, each twice the one before."""
        first = max(2, math.floor(self.warmup * VALIDATIONS + 1e-9) + 1)
        return [count / VALIDATIONS for count in (first, 2 * first, 4 * first) if count < VALIDATIONS]

    def keeps(self, trial: Trial, trials: Iterable[Trial]) -> bool:
        """Whether a trial goes on after its newest validation. `trials` includes it."""
        earlier = trial.curve[-2][0] if len(trial.curve) > 1 else 0
        passed = [rung for rung in self.rungs if earlier < rung_step(trial, rung) <= trial.step]
        if not passed or trial.step >= trial.total_steps:
            return True
        own, *rivals = (score_at(each, passed[-1]) for each in (trial, *trials))
        scores = [score for score in rivals if score is not None]
        return sum(score > (own or 0) for score in scores) < math.ceil(len(scores) / self.keep_one_in)


def rung_step(trial: Trial, rung: float) -> int:
    return math.ceil(rung * trial.total_steps - 1e-9)


def score_at(trial: Trial, rung: float) -> float | None:
    """The best score until the rung, or None for a trial that has not reached it."""
    best = -math.inf
    for step, score in trial.curve:
        best = max(best, score)
        if step >= rung_step(trial, rung):
            return best
    return None
