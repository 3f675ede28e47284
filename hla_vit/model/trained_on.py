"""The pictures that a model has learned from, as hashes, so that a score can leave them out."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hla_vit.config import PixelFormat
from hla_vit.data.index import Split
from hla_vit.files import replacing

# 284,000 hashes of 40 bits take 0.9 MB, and a new picture matches one of them once in four million.
_HASH_BITS = 40
_METADATA_KEY = b"hla-vit"


@dataclass(frozen=True)
class TrainingSet:
    """The data of one training. A fine-tuned model has its own and its origin's."""

    fingerprint: str | None = None
    splits: list[str] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    """The kinds of `Split.hashes` that were kept. A model of format 1 kept none."""
    size: int = 0
    grey: bool = False

    def is_recognisable_in(self, split: Split) -> bool:
        """Whether the split's copies of these pictures would have the same hashes."""
        if self.fingerprint == split.pack.fingerprint:
            return True
        shared = set(self.kinds) & split.hashes.keys()
        if PixelFormat(self.size, self.grey) != split.pack.pixels:
            shared.discard("picture")
        return bool(shared)


def _shortened(hashes: np.ndarray) -> np.ndarray:
    return hashes.astype(np.int64) & (2**_HASH_BITS - 1)


@dataclass(frozen=True, eq=False)
class TrainedOn:
    sets: tuple[TrainingSet, ...] = ()
    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """Sorted, and of every kind and set together."""
    _overlaps: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict, repr=False)

    def including(self, split: Split, rows: np.ndarray) -> "TrainedOn":
        """After further training on some rows of a split."""
        pixels = split.pack.pixels
        new = TrainingSet(split.pack.fingerprint, [*split.names], [*split.hashes], pixels.size, pixels.grey)
        return self.joined(
            TrainedOn((new,), np.concatenate([_shortened(values[rows]) for values in split.hashes.values()]))
        )

    def joined(self, other: "TrainedOn") -> "TrainedOn":
        ordered = np.sort(np.concatenate([self.hashes, other.hashes]))
        return TrainedOn((*self.sets, *other.sets), ordered[np.diff(ordered, prepend=-1) > 0])

    def overlap(self, split: Split) -> np.ndarray:
        """For each row, whether the model is known to have learned from that picture or a near copy."""
        key = (split.pack.manifest["index_sha256"], *split.names)
        if key not in self._overlaps:  # Validation asks after each epoch.
            self._overlaps[key] = self._find_overlap(split)
        return self._overlaps[key]

    def _find_overlap(self, split: Split) -> np.ndarray:
        found, train = self._contains(split), Split(split.pack, ("train",))
        copies = split.columns("copy_of_train")["copy_of_train"].to_numpy()
        of_this_pack = [each for each in self.sets if each.fingerprint == split.pack.fingerprint]
        if unhashed := [name for each in of_this_pack if not each.kinds for name in each.splits]:
            pictures = Split(split.pack, tuple(unhashed)).hashes["picture"]
            return found | copies | np.isin(split.hashes["picture"], pictures)
        if len(train) and self._contains(train).all():
            return found | copies
        if of_this_pack:
            # Only part of train was used. The index does not say which picture a near copy is near to.
            return found | (copies & ~np.isin(split.hashes["picture"], train.hashes["picture"]))
        return found

    def _contains(self, split: Split) -> np.ndarray:
        found = np.zeros(len(split), bool)
        if len(self.hashes):
            for values in map(_shortened, split.hashes.values()):
                found |= self.hashes.take(np.searchsorted(self.hashes, values), mode="clip") == values
        return found


def write_trained_on(path: Path, trained_on: TrainedOn, origin: Mapping[str, Any]) -> None:
    """`origin` names the weights that the training started from."""
    metadata = {"sets": [dataclasses.asdict(each) for each in trained_on.sets], "origin": origin}
    table = pa.table({"hash": trained_on.hashes}, metadata={_METADATA_KEY: json.dumps(metadata)})
    with replacing(path) as partial:
        pq.write_table(table, partial, use_dictionary=False, column_encoding="DELTA_BINARY_PACKED")


def read_trained_on(path: Path) -> tuple[TrainedOn, dict[str, Any]]:
    with path.open("rb") as file:
        table = pq.ParquetFile(file).read()
    metadata = json.loads(table.schema.metadata[_METADATA_KEY])
    sets = tuple(TrainingSet(**each) for each in metadata["sets"])
    return TrainedOn(sets, table["hash"].to_numpy()), metadata["origin"]


def is_trained_on_file(path: Path) -> bool:
    schema = pq.read_schema(path)
    return schema.names == ["hash"] and _METADATA_KEY in (schema.metadata or {})
