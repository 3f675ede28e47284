"""Carves the splits that a source lacks out of train.

Each group, or each picture that is in none, draws a number from 0 to 1 that depends only on the seed and on
its own name or pixels. The lowest draws go to test and the highest to val, so adding images moves no others.
What is carved is a unit: everything that groups and copies join.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

BALANCED_PER_CLASS = 500
# By chance, a few large units could fill a split. None takes more than this multiple of its share.
_MOST_OVER_SHARE = 2.5
_MOVABLE_PER_CLASS = 6


def _rank(split: str, draws: np.ndarray | float) -> np.ndarray | float:
    return draws if split == "test" else 1 - draws


@dataclass(frozen=True)
class Holdout:
    splits: tuple[str, ...]
    """Those to carve."""
    class_sizes: Mapping[str, int]
    fraction: float
    balanced: bool
    seed: int

    def draw(self, identity: str | int) -> float:
        digest = hashlib.sha1(f"{self.seed} {identity!r}".encode(), usedforsecurity=False).digest()
        return int.from_bytes(digest[:6]) / 2**48

    @cached_property
    def _balanced_quota(self) -> int:
        return max(1, round(min(BALANCED_PER_CLASS, min(self.class_sizes.values()) * self.fraction)))

    def is_likely(self, label: str, draw: float) -> bool:
        """Whether an image may well be held out. Such an image is stored only once the carving is known."""
        share = 3 * self._balanced_quota / self.class_sizes[label] if self.balanced else self.fraction
        return any(_rank(split, draw) < share for split in self.splits)

    def carve(self, labels: np.ndarray, draws: np.ndarray, units: np.ndarray) -> np.ndarray:
        """For each image, 0 for train or its split's position in `splits`, counted from 1."""
        carving = _Carving(labels, np.unique(units, return_inverse=True)[1], self.fraction)
        # A unit ranks as its worst member, so that a new copy cannot pull an image out of train.
        ranks = [carving.highest(np.asarray(_rank(split, draws))) for split in self.splits]
        joined = carving.highest(draws) > 1 - carving.highest(1 - draws) + 2**-50
        for side, rank in enumerate(ranks, 1):
            if self.balanced:
                carving.fill(
                    side, np.argsort(rank), np.full(carving.classes, self._balanced_quota), whole=True
                )
            else:
                carving.take_below(side, rank)
        for side, rank in enumerate([] if self.balanced else ranks, 1):
            carving.top_up(side, rank, joined)
        carving.spread_classes(ranks)
        return carving.sides[carving.units]


class _Carving:
    """The side of each unit, as it is decided."""

    def __init__(self, labels: np.ndarray, units: np.ndarray, fraction: float) -> None:
        self.labels, self.units, self.fraction = labels, units, fraction
        self.classes = int(labels.max()) + 1
        self.sizes = np.bincount(units)
        self.sides = np.zeros(len(self.sizes), np.int64)
        self.limit = _MOST_OVER_SHARE * fraction * len(labels)
        self._labels_by_unit, self._ends = labels[np.argsort(units, kind="stable")], np.cumsum(self.sizes)

    def highest(self, values: np.ndarray) -> np.ndarray:
        result = np.zeros(len(self.sizes))
        np.maximum.at(result, self.units, values)
        return result

    def _class_counts(self, chosen: np.ndarray) -> np.ndarray:
        return np.bincount(self.labels[chosen[self.units]], minlength=self.classes)

    def _labels_of(self, unit: int) -> Counter[int]:
        return Counter(self._labels_by_unit[self._ends[unit] - self.sizes[unit] : self._ends[unit]].tolist())

    def take_below(self, side: int, rank: np.ndarray) -> None:
        order = np.argsort(rank)
        order = order[(rank[order] < self.fraction) & (self.sizes[order] <= self.limit)]
        self.sides[order[np.cumsum(self.sizes[order]) <= self.limit]] = side

    def fill(self, side: int, order: np.ndarray, quotas: np.ndarray, whole: bool) -> None:
        """Takes units in order while each class has room for them: for all of a unit, or for half."""
        room = {label: quota for label, quota in enumerate(quotas.tolist()) if quota >= 0.5}
        for unit in order[self.sides[order] == 0].tolist():
            if not room:
                break
            needs = self._labels_of(unit)
            fitting = sum(min(count, room.get(label, 0)) for label, count in needs.items())
            if fitting >= self.sizes[unit] * (1 if whole else 0.5):
                self.sides[unit] = side
                for label in needs.keys() & room.keys():
                    room[label] -= needs[label]
                    if room[label] < 0.5:
                        del room[label]

    def top_up(self, side: int, rank: np.ndarray, joined: np.ndarray) -> None:
        """Units of several draws are rarely taken. Where they are over a quarter of a class, some must be."""
        excess = (4 * self._class_counts(joined) - np.bincount(self.labels)) / 3
        owed = self.fraction * excess - self._class_counts(joined & (self.sides == side))
        order = np.argsort(rank)
        self.fill(side, order[joined[order]], owed, whole=False)

    def spread_classes(self, ranks: Sequence[np.ndarray]) -> None:
        """Moves the fewest units that put each class in every split that it can be in, train first.

        A person's images span classes, so moving one unit may mend one class and break another. A small
        integer program finds the best moves.
        """
        sides = np.arange(1 + len(ranks))
        if all(self._class_counts(self.sides == side)[self.labels].all() for side in sides):
            return
        from scipy import sparse
        from scipy.optimize import Bounds, LinearConstraint, milp

        holds = sparse.csr_array((np.ones(len(self.labels)), (self.labels, self.units))).sign()
        is_movable = np.zeros(len(self.sides), bool)
        for units in np.split(holds.indices, holds.indptr[1:-1]):
            for rank in ranks:
                is_movable[units[np.argsort(rank[units])[:_MOVABLE_PER_CLASS]]] = True
        movable = np.flatnonzero(is_movable)
        lacking = np.concatenate(
            [self._class_counts(~is_movable & (self.sides == side)) == 0 for side in sides]
        )

        # The variables are (side, unit), 1 where the unit goes, then (side, class), 1 where it stays absent.
        too_large = 10 * (self.sizes > self.limit)
        move_costs = np.stack([2 - np.min(ranks, 0), *(1 + rank + too_large for rank in ranks)])[:, movable]
        move_costs[self.sides[movable], np.arange(len(movable))] = 0
        absence_costs = np.repeat([1e7, 1.1e3, 1e3][: len(sides)], self.classes)
        one_side = sparse.hstack(
            [sparse.eye_array(len(movable))] * len(sides) + [sparse.csr_array((len(movable), len(lacking)))]
        )
        presence = sparse.hstack(
            [sparse.block_diag([holds[:, movable]] * len(sides)), sparse.eye_array(len(lacking))]
        )
        best = milp(
            np.concatenate([move_costs.ravel(), absence_costs]),
            constraints=[LinearConstraint(one_side, 1, 1), LinearConstraint(presence, lacking.astype(float))],
            integrality=1,
            bounds=Bounds(0, 1),
            options={"mip_rel_gap": 0, "node_limit": 2000},
        )
        self.sides[movable] = best.x[: move_costs.size].reshape(move_costs.shape).argmax(0)
