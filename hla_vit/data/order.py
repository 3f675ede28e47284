"""The images and random draws of a step, as a pure function of the seed and the step."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

_SHUFFLE, _CLASS_CYCLE, _DRAWS = range(3)
# These share one sequence of draws, each from its own place. Stored runs resume on exactly those numbers.
_SHARED_SEQUENCE = {
    "augmentation flip": 0,
    "augmentation warp": 1,
    "augmentation erase": 5,
    "stream global": 10,
}


def _random(*key: int) -> np.random.RandomState:
    """RandomState, because NumPy promises that its streams never change."""
    return np.random.RandomState(key)


class SampleOrder:
    def __init__(
        self, labels: np.ndarray, batch_size: int, seed: int, balance: bool, subset: float = 1.0
    ) -> None:
        self.batch_size, self.seed, self.balance = batch_size, seed, balance
        by_class = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
        by_class = [rows for rows in by_class if len(rows)]
        if subset < 1:  # The same images for every seed, so that seeds differ in nothing else.
            by_class = [
                _random(0).permutation(rows)[: max(1, round(subset * len(rows)))] for rows in by_class
            ]
        self._cycles = [
            _random(seed, _CLASS_CYCLE, label).permutation(rows) for label, rows in enumerate(by_class)
        ]
        self.chosen = np.concatenate(by_class)
        """The rows that training uses."""
        self.images = len(self.chosen)
        self.steps_per_epoch = -(-self.images // batch_size)
        self._cached: tuple[int, np.ndarray] = (-1, np.empty(0))
        self._generator = _random(0)  # Seeding one again is ten times as fast as making one.

    def turns(self, start: int, count: int) -> np.ndarray:
        """A stretch of an endless sequence, in which each image, or else each class, comes equally often."""
        places = np.arange(start, start + count)
        if not self.balance:
            return _random(self.seed, _CLASS_CYCLE).permutation(self.chosen)[places % self.images]
        # Each class goes on through its own cycle, so a large one is covered over several epochs.
        turns, labels = np.divmod(places, len(self._cycles))
        sizes = np.array([len(cycle) for cycle in self._cycles])
        return np.concatenate(self._cycles)[(np.cumsum(sizes) - sizes)[labels] + turns % sizes[labels]]

    def rows_of_epoch(self, epoch: int, slots: int) -> np.ndarray:
        return self.turns(epoch * slots, slots) if self.balance else np.concatenate(self._cycles)

    def _epoch(self, epoch: int) -> np.ndarray:
        slots = self.steps_per_epoch * self.batch_size
        rows = self.rows_of_epoch(epoch, slots)
        # The last batch is filled from the epoch's start: shapes stay static and no image is dropped.
        return np.resize(_random(self.seed, _SHUFFLE, epoch).permutation(rows), slots)

    def rows(self, step: int) -> np.ndarray:
        """The global batch of a step, counted from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._cached[0] != epoch:
            self._cached = epoch, self._epoch(epoch)
        return self._cached[1][position * self.batch_size : (position + 1) * self.batch_size]

    def draws(self, step: int, widths: Mapping[str, int]) -> np.ndarray:
        """Uniform draws as (image, draw) for the global batch: the columns of each named user in turn.

        A user's draws depend on its name, so adding another user does not shift them.
        """
        ends = [start + widths.get(name, 0) for name, start in _SHARED_SEQUENCE.items()]
        shared = self._sequence(max(ends), step)
        columns = [
            shared[_SHARED_SEQUENCE[name] :][:width]
            if name in _SHARED_SEQUENCE
            else self._sequence(width, step, zlib.crc32(name.encode()))
            for name, width in widths.items()
            if width
        ]
        return (np.concatenate(columns).T / (1 << 24)).astype(np.float32)

    def _sequence(self, width: int, *key: int) -> np.ndarray:
        self._generator.seed([self.seed, _DRAWS, *key])
        return self._generator.randint(0, 1 << 24, (width, self.batch_size), np.int32)


class MixedOrder(SampleOrder):
    """Over several packs' rows in turn. Each pack has its share of an epoch, and its own balancing."""

    def __init__(self, orders: Sequence[SampleOrder], sizes: Sequence[int], weights: Sequence[float]) -> None:
        self.orders, self._starts = orders, np.cumsum(sizes) - sizes
        chosen = np.concatenate(
            [start + order.chosen for start, order in zip(self._starts, orders, strict=True)]
        )
        super().__init__(np.zeros(len(chosen), int), orders[0].batch_size, orders[0].seed, False)
        self.chosen, self.balance = chosen, any(order.balance for order in orders)
        shares = np.array(weights or [order.images for order in orders])
        self._counts = np.maximum(1, np.round(self.images * shares / shares.sum())).astype(int)

    def rows_of_epoch(self, epoch: int, slots: int) -> np.ndarray:
        parts = zip(self._starts, self.orders, self._counts, strict=True)
        return np.concatenate([start + order.turns(epoch * count, count) for start, order, count in parts])
