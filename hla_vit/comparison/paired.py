"""Whether two recipes differ, judged from their scores on the same images or folds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

SIGNIFICANCE = 0.05


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    """The ends of the 95% interval."""
    p_value: float
    test: str


def paired_test(first: np.ndarray, second: np.ndarray, folds: bool = False) -> Difference:
    """Each array has a row for each seed, and a column for each image or fold.

    The variance of the difference is the sum of the columns' part, as in a paired t-test, and each
    recipe's seeds' part, as in Welch's test. The noise of a single cell is in both, which errs on the
    side of finding no difference.
    """
    differences = first.mean(0) - second.mean(0)
    mean, count = float(differences.mean()), len(differences)
    if count < 2:
        return Difference(mean, -1.0, 1.0, 1.0, "none")
    scale = 1 / count
    if folds:  # Folds share most of their training images (Nadeau and Bengio, 2003).
        scale += 1 / (count - 1)
    parts = [(differences.var(ddof=1) * scale, count - 1)]
    for scores in (first, second):
        if (seeds := len(scores)) > 1:
            parts.append((scores.mean(1).var(ddof=1) / seeds, seeds - 1))
    variance = sum(part for part, _ in parts)
    if variance > 1e-24:
        freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)  # Satterthwaite's.
        error = math.sqrt(variance)
        p_value = 2 * special.stdtr(freedom, -abs(mean) / error)
        reach = float(special.stdtrit(freedom, 1 - SIGNIFICANCE / 2) * error)
    else:  # Every column differs by the same amount, so only a sign test is left.
        p_value, reach = _sign_test(differences), 0.0
    test = "t over folds and seeds" if folds else "t over images and seeds"
    if not folds and len(first) == len(second) == 1 and np.isin(differences, (-1, 0, 1)).all():
        p_value, test = _sign_test(differences), "McNemar"
    return Difference(mean, mean - reach, mean + reach, float(p_value), test)


def _sign_test(differences: np.ndarray) -> float:
    """Exact and two-sided. On right and wrong answers, this is McNemar's test."""
    wins, losses = int((differences > 1e-12).sum()), int((differences < -1e-12).sum())
    return min(1.0, 2 * float(special.bdtr(min(wins, losses), wins + losses, 0.5)))


def holm(p_values: Sequence[float], comparisons: int) -> list[float]:
    """Holm's adjustment. `comparisons` may count further ones that were not made."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values).tolist()):
        highest = max(highest, (comparisons - rank) * p_values[index])
        adjusted[index] = min(1.0, highest)
    return adjusted
