"""Carves the splits that a source lacks out of train, keeping copies of a picture on one side."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from hla_vit.packing.shards import Numbered

BALANCED_PER_CLASS = 500


class Holdout:
    """Copies show only once all of train is decoded. So spare candidates are withheld, then settled."""

    def __init__(
        self, train: Sequence[Numbered], splits: Sequence[str], fraction: float, balanced: bool, seed: int
    ) -> None:
        self.splits = splits
        self.samples = dict(train)
        by_class = defaultdict(list)
        for position, sample in train:
            if not sample.problem:
                by_class[sample.label].append(position)
        smallest = min(map(len, by_class.values()), default=0)
        self.quotas: dict[str, int] = {}
        self.candidates: list[int] = []
        for label, positions in sorted(by_class.items()) if splits else ():
            wanted = min(BALANCED_PER_CLASS, smallest * fraction) if balanced else len(positions) * fraction
            # Every class keeps an image to train on.
            self.quotas[label] = min(max(1, round(wanted)), (len(positions) - 1) // len(splits))
            spare = self.quotas[label] * len(splits) * 5 // 4 + 4
            self.candidates += np.random.RandomState(seed).permutation(positions)[:spare].tolist()

    def settle(self, withheld: Mapping[int, int]) -> dict[str, list[Numbered]]:
        """The split of each withheld sample, given its picture. The spares return to train."""
        copies = defaultdict(list)
        for position, picture in withheld.items():
            copies[picture].append(position)
        settled: dict[str, list[Numbered]] = {split: [] for split in ("train", *self.splits)}
        room = {split: Counter(self.quotas) for split in self.splits}
        for candidate in self.candidates:
            if candidate in withheld and (group := copies.pop(withheld[candidate], None)):
                needs = Counter(self.samples[position].label for position in group)
                split = next((split for split in self.splits if needs <= room[split]), "train")
                if split in room:
                    room[split] -= needs
                settled[split] += [(position, self.samples[position]) for position in group]
        return {
            split: sorted(samples, key=lambda numbered: numbered[0]) for split, samples in settled.items()
        }
