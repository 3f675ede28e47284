"""Packs as a run may see them: one fold of a pack, or several packs as one. No pixel is copied."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hla_vit.config import PixelFormat
from hla_vit.data.images import from_pixels, to_pixels
from hla_vit.data.index import Pack, Split
from hla_vit.errors import UserError

_SPLITS = ("train", "val", "test")
_PARTS_FOR_VAL = 9
"""A fold's val is one of so many parts of what its test leaves."""


class _View(Pack):
    """A pack whose index lies in memory."""

    def __init__(self, like: Pack, table: pa.Table, identity: object, **manifest: Any) -> None:
        self.folder, self.shard_paths, self.table = like.folder, like.shard_paths, table
        self.column_names = table.column_names
        self.fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self.manifest = like.manifest | manifest | {"index_sha256": self.fingerprint}
        self.classes, self.pixels = self.manifest["classes"], PixelFormat(**self.manifest["pixels"])
        counts = Counter(zip(table["split"].to_pylist(), table["label"].to_pylist(), strict=True))
        self.manifest["counts"] = {
            split: {name: counts[split, name] for name in self.classes} for split in _SPLITS
        }

    def index(self, columns: list[str] | None = None, filters: Any = None) -> pa.Table:
        table = self.table.select(list(dict.fromkeys([*columns, "split"]))) if columns else self.table
        table = table.filter(pq.filters_to_expression(filters)) if filters else table
        return table.select(columns) if columns else table


class Fold(_View):
    """All of a pack's images, divided anew so that each is in the test split of exactly one fold."""

    def __init__(self, pack: Pack, fold: int, folds: int) -> None:
        table, self.whole = pack.index(), pack
        # Format 1 knows no people, and only exact copies.
        families = table["family" if "family" in table.column_names else "picture"].to_numpy()
        _, first, families, sizes = np.unique(families, True, True, True)
        if len(sizes) < folds + 2:
            raise UserError(
                f"{pack.folder} has only {len(sizes)} people or unrelated images, too few for {folds} folds "
                "with a val split each. Use fewer folds."
            )
        labels = table["label"].take(first).to_numpy(zero_copy_only=False).astype(str)
        # Like families follow each other, so dealing them out gives each fold the same sizes and classes.
        order = np.lexsort((table["picture"].take(first).to_numpy(), labels, -sizes))
        splits = np.full(len(sizes), "train")
        in_test = _dealt(len(order), folds) == fold
        rest, parts = order[~in_test], min(_PARTS_FOR_VAL, int((~in_test).sum()))
        splits[order[in_test]], splits[rest[_dealt(len(rest), parts) == fold % parts]] = "test", "val"
        for name, values in ("split", splits[families]), ("copy_of_train", np.zeros(len(table), bool)):
            table = table.set_column(table.column_names.index(name), name, pa.array(values))
        super().__init__(pack, table, (pack.fingerprint, fold, folds))


def _dealt(count: int, hands: int) -> np.ndarray:
    """There and back again, so that no hand always gets the larger card."""
    rounds, places = np.divmod(np.arange(count), hands)
    return np.where(rounds % 2, hands - 1 - places, places)


class Joined(_View):
    """Several packs with their classes matched by name. The first one's framing is the model's."""

    def __init__(self, packs: Sequence[Pack], names: Sequence[str]) -> None:
        fingerprints = [pack.fingerprint for pack in packs]
        if len(set(fingerprints)) < len(packs):
            raise UserError("--data names the same pack twice. Give it once, and use --train.pack_weights.")
        self.members, self._names = list(packs), list(names)
        tables = [pack.index().drop_columns("votes") for pack in packs]
        tables = [
            table.append_column("pack", pa.repeat(name, len(table)))
            for table, name in zip(tables, names, strict=True)
        ]

        def of_all(key: str) -> list[Any]:
            return [pack.manifest[key] for pack in packs]

        super().__init__(
            packs[0],
            pa.concat_tables(tables, promote_options="default"),
            fingerprints,
            format=min(of_all("format")),
            dataset=" + ".join(of_all("dataset")),
            label_rule=" + ".join(of_all("label_rule")),
            classes=list(dict.fromkeys(name for pack in packs for name in pack.classes)),
            pixels={
                "size": max(pack.pixels.size for pack in packs),
                "grey": all(pack.pixels.grey for pack in packs),
            },
            balance=any(of_all("balance")),
        )

    @property
    def names(self) -> list[str]:
        return self._names

    def split(self, *names: str) -> Split:
        super().split(*names)
        return JoinedSplit(self, names)


@dataclass(frozen=True)
class JoinedSplit(Split):
    """Its rows are those of each pack's split in turn."""

    pack: Joined

    @cached_property
    def parts(self) -> list[Split]:
        return [Split(member, self.names) for member in self.pack.members]

    @cached_property
    def vote_shares(self) -> np.ndarray | None:
        if not any(member.manifest["vote_columns"] for member in self.pack.members):
            return None
        shares, start = np.eye(len(self.pack.classes), dtype=np.float32)[self.labels], 0
        for part in self.parts:
            if len(part) and part.vote_shares is not None:
                columns = [self.pack.classes.index(name) for name in part.pack.classes]
                shares[start : start + len(part), columns] = part.vote_shares
            start += len(part)
        return shares

    def read(self, rows: np.ndarray, into: np.ndarray | None = None) -> np.ndarray:
        rows, start = np.asarray(rows), 0
        pixels = np.empty((len(rows), *self.pack.pixels.shape), np.uint8) if into is None else into
        for part in self.parts:
            places = np.flatnonzero((start <= rows) & (rows < start + len(part)))
            if len(places):
                own = part.read(rows[places] - start)
                if part.pack.pixels.size != self.pack.pixels.size:
                    resized = PixelFormat(self.pack.pixels.size, part.pack.pixels.grey)
                    own = np.stack([to_pixels(from_pixels(image), resized) for image in own])
                pixels[places] = own  # A grey image fills all three channels.
            start += len(part)
        return pixels
