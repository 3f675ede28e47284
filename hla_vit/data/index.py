"""A pack on disk: its manifest, its index, and checked random access to its pixels."""

import hashlib
import json
import math
import os
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from hla_vit.config import PixelFormat
from hla_vit.data.images import from_pixels
from hla_vit.errors import UserError, some
from hla_vit.files import read_json, sha256_of, with_checksum

FORMAT = 2
MANIFEST_FILE, INDEX_FILE = "manifest.json", "index.parquet"
SKIPPED_FILE, CONTACT_SHEET_FILE = "skipped.csv", "contact-sheet.png"
SHARD_FILE = re.compile(r"(train|val|test)-\d+\.tar")
_REMEDY = "Copy the pack again, or rebuild it with `hla-vit pack --overwrite`."
_KEYS_OF_EVERY_FORMAT = {
    "format": int,
    "dataset": str,
    "classes": list,
    "counts": dict,
    "label_rule": str,
    "vote_columns": list,
    "balance": bool,
    "pixels": dict,
    "framing": dict,
    "carved": dict | None,
    "skipped": int,
    "copies_of_train": dict,
    "notes": list,
    "index_sha256": str,
    "shards": list,
}
_TAR_BLOCK = 512


def is_manifest(value: Any) -> bool:
    """Whether this JSON is a pack's manifest, even one that has lost some keys."""
    return isinstance(value, dict) and 3 * len(value.keys() & _KEYS_OF_EVERY_FORMAT) > 2 * len(
        _KEYS_OF_EVERY_FORMAT
    )


def sealed(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest with a checksum of all its other keys, by which an edit is noticed."""
    return with_checksum(manifest, "sha256")


def netpbm_header(pixels: PixelFormat) -> bytes:
    """What precedes the raw pixels in a shard's PGM or PPM member."""
    return f"{'P5' if pixels.grey else 'P6'}\n{pixels.size} {pixels.size}\n255\n".encode()


def _altered(origin: object, what: str) -> UserError:
    return UserError(f"The {MANIFEST_FILE} of {origin} is altered: {what}. {_REMEDY}")


def check_manifest(manifest: Any, origin: object) -> None:
    if not is_manifest(manifest):
        raise UserError(
            f"{origin} is not an hla-vit pack: its manifest is another's. Run `hla-vit pack` on it."
        )
    if isinstance(manifest.get("format"), int) and manifest["format"] > FORMAT:
        raise UserError(f"{origin} was packed by a newer hla-vit. Upgrade to open it.")
    for key, kind in _KEYS_OF_EVERY_FORMAT.items():
        if key not in manifest or not isinstance(manifest[key], kind):  # type: ignore[arg-type]
            raise _altered(origin, f"'{key}' is missing or of another type")
    if (manifest["format"] != 1 or "sha256" in manifest) and manifest != sealed(manifest):
        raise _altered(origin, "its checksum differs")
    for shard in manifest["shards"]:
        types = {key: type(value) for key, value in shard.items()} if isinstance(shard, dict) else None
        if types != {"name": str, "count": int, "bytes": int, "sha256": str}:
            raise _altered(origin, "an entry of 'shards' is incomplete")
    if {key: type(value) for key, value in manifest["pixels"].items()} != {"size": int, "grey": bool}:
        raise _altered(origin, "'pixels' is incomplete")
    if strange := [shard["name"] for shard in manifest["shards"] if not SHARD_FILE.fullmatch(shard["name"])]:
        raise UserError(
            f"The manifest of {origin} names files that are no shards ({some(strange)}). {_REMEDY}"
        )


def fingerprint_of(manifest: dict[str, Any]) -> str:
    """Equal for packs of the same images, labels and splits, wherever and whenever they were made."""
    content = [manifest["classes"], [(shard["name"], shard["sha256"]) for shard in manifest["shards"]]]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def read_manifest(folder: Path) -> dict[str, Any]:
    if not folder.exists():
        raise UserError(
            f"{folder} does not exist. Check the path, or make a pack with `hla-vit pack SOURCE OUT`."
        )
    if not (folder / MANIFEST_FILE).is_file():
        if (folder / INDEX_FILE).is_file() and any(map(SHARD_FILE.fullmatch, os.listdir(folder))):
            raise UserError(f"{folder} is a half-written pack: it has no {MANIFEST_FILE}. {_REMEDY}")
        raise UserError(f"{folder} is not a pack. Make one with `hla-vit pack {folder} OUT`.")
    manifest = read_json(folder / MANIFEST_FILE)
    check_manifest(manifest, folder)
    return manifest


class Pack:
    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.expanduser()
        self.manifest = manifest = read_manifest(folder)
        self.classes: list[str] = manifest["classes"]
        self.pixels = PixelFormat(**manifest["pixels"])
        self.fingerprint = fingerprint_of(manifest)
        self.shard_paths = [str(folder / shard["name"]) for shard in manifest["shards"]]
        for path, shard in zip(self.shard_paths, manifest["shards"], strict=True):
            if not os.path.isfile(path):
                raise UserError(f"The shard {path} is missing. {_REMEDY}")
            if (size := os.path.getsize(path)) != shard["bytes"]:
                raise UserError(
                    f"The shard {path} has {size:,} bytes instead of {shard['bytes']:,}. {_REMEDY}"
                )
        if not (folder / INDEX_FILE).is_file() or sha256_of(folder / INDEX_FILE) != manifest["index_sha256"]:
            raise UserError(f"{folder / INDEX_FILE} is missing or altered. {_REMEDY}")
        if manifest["format"] == 1 and (key := self._contradicted_key()):
            raise _altered(folder, f"'{key}' does not agree with the index and shards")

    @property
    def names(self) -> list[str]:
        """Of the packs that it is made of."""
        return [self.folder.absolute().name]

    @cached_property
    def column_names(self) -> list[str]:
        with (self.folder / INDEX_FILE).open("rb") as file:
            return pq.read_schema(file).names

    def index(self, columns: list[str] | None = None, filters: Any = None) -> pa.Table:
        with (self.folder / INDEX_FILE).open("rb") as file:  # Arrow takes only UTF-8 paths.
            return pq.read_table(file, columns=columns, filters=filters)

    def _contradicted_key(self) -> str | None:
        """Format 1 has no checksum of its manifest, so it is compared with what the other files show."""
        manifest, index = self.manifest, self.index()

        def tally(rows: pa.Table, *columns: str) -> Counter[tuple[str, ...]]:
            groups = rows.group_by(list(columns)).aggregate([("key", "count")]).to_pylist()
            return Counter({tuple(row[name] for name in columns): row["key_count"] for row in groups})

        counts, copies = tally(index, "split", "label"), tally(index.filter(index["copy_of_train"]), "split")
        header, stored_classes = netpbm_header(self.pixels), {}
        labels = pc.unique(index["label"])
        for row in index.take(pc.index_in(labels, index["label"])).to_pylist():
            if (shard := str(self.folder / row["shard"])) not in self.shard_paths:
                return "shards"
            with open(shard, "rb") as file:
                file.seek(row["offset"] - len(header))
                if file.read(len(header)) != header:
                    return "pixels"
                end = row["offset"] + math.prod(self.pixels.shape)
                file.seek(end + -end % _TAR_BLOCK + _TAR_BLOCK)  # The content of the next member, KEY.cls.
                stored_classes[row["label"]] = file.read(8).rstrip(b"\0")
        classes = sorted(stored_classes, key=lambda name: stored_classes[name].rjust(8))
        carved, framing = (
            manifest["carved"],
            set(manifest["framing"]) - {"centre_x", "centre_y", "face_height"},
        )
        agrees = {
            "format": "original" not in index.column_names,
            "classes": self.classes == classes,
            "counts": manifest["counts"]
            == {split: {name: counts[split, name] for name in classes} for split in ("train", "val", "test")},
            "copies_of_train": manifest["copies_of_train"]
            == {split: copies[split,] for split in ("val", "test")},
            "shards": [((shard["name"],), shard["count"]) for shard in manifest["shards"]]
            == sorted(tally(index, "shard").items()),
            "vote_columns": len(manifest["vote_columns"]) == len(index["votes"][0].as_py() or ()),
            "balance": manifest["balance"] == (manifest["dataset"] == "affectnet"),
            "carved": not carved or carved.keys() == {"splits", "seed"},
            "framing": framing == {"origin"} and len(manifest["framing"]) in (1, 4),
        }
        return next((key for key, holds in agrees.items() if not holds), None)

    def count(self, split: str) -> int:
        return sum(self.manifest["counts"][split].values())

    def split(self, *names: str) -> "Split":
        """The images of one split, or of several together."""
        if "train" in names and not any(map(self.count, names)):
            raise UserError(
                f"{self.folder} has no train split, so it is only for scoring. To train on its images, "
                "pack them again with --resplit."
            )
        if not any(map(self.count, names)):
            raise UserError(f"{self.folder} has no {names[0]} split. Choose another with --split.")
        return Split(self, names)

    def verify(self) -> None:
        """Reads every byte."""
        for path, shard in zip(self.shard_paths, self.manifest["shards"], strict=True):
            if sha256_of(Path(path)) != shard["sha256"]:
                raise UserError(f"The shard {path} is altered: its checksum differs. {_REMEDY}")


@dataclass(frozen=True)
class Split:
    """Images by row number. Pixels stay in the page cache, so the ranks of a node share one copy."""

    pack: Pack
    names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.labels)

    def columns(self, *names: str) -> pa.Table:
        return self.pack.index(list(names), [("split", "in", self.names)])

    def _positions(self, column: str, values: list[str]) -> np.ndarray:
        positions = pc.index_in(self.columns(column)[column], pa.array(values))
        if positions.null_count:
            raise UserError(f"{self.pack.folder / MANIFEST_FILE} does not match its index. {_REMEDY}")
        return positions.to_numpy()

    @cached_property
    def labels(self) -> np.ndarray:
        return self._positions("label", self.pack.classes).astype(np.int64)

    @cached_property
    def hashes(self) -> dict[str, np.ndarray]:
        """Numbers that only copies of an image share, by kind.

        `picture` is of its stored pixels. `original`, which format 1 lacks, is of the face in grey before
        resizing, so it is the same in packs of any size, grey or colour.
        """
        kinds = ("picture",) if self.pack.manifest["format"] == 1 else ("picture", "original")
        columns = self.columns(*kinds)
        return {kind: columns[kind].to_numpy() for kind in kinds}

    @cached_property
    def _places(self) -> np.ndarray:
        shards = self._positions("shard", [shard["name"] for shard in self.pack.manifest["shards"]])
        return np.stack([shards, *(column.to_numpy() for column in self.columns("offset", "checksum"))], 1)

    @cached_property
    def vote_shares(self) -> np.ndarray | None:
        """(image, class): each class's share of the votes for any class."""
        if not (voted := self.pack.manifest["vote_columns"]):
            return None
        votes = pc.list_flatten(self.columns("votes")["votes"]).to_numpy().reshape(len(self), -1)
        # Merged classes have several columns of one name.
        votes = votes.astype(np.float32) @ np.equal.outer(voted, self.pack.classes).astype(np.float32)
        unvoted = np.flatnonzero(votes.sum(1) == 0)
        votes[unvoted, self.labels[unvoted]] = 1
        return votes / votes.sum(1, keepdims=True)

    @cached_property
    def affect(self) -> np.ndarray | None:
        """(image, 2): valence and arousal, or NaN where an image has none. None if no image has any."""
        if "valence" not in self.pack.column_names:
            return None
        values = np.stack([column.to_numpy() for column in self.columns("valence", "arousal")], 1)
        return values if np.isfinite(values).any() else None

    def sample(self, count: int, label: int | None = None) -> list[Image.Image]:
        """A fixed random choice, of one class or of all."""
        rows = np.arange(len(self)) if label is None else np.flatnonzero(self.labels == label)
        return list(map(from_pixels, self.read(np.random.RandomState(0).permutation(rows)[:count])))

    def read(self, rows: np.ndarray, into: np.ndarray | None = None) -> np.ndarray:
        """Bytes as (image, row, column, channel), each image checked against its checksum."""
        pixels = np.empty((len(rows), *self.pack.pixels.shape), np.uint8) if into is None else into
        for image, (shard, offset, checksum) in zip(pixels, self._places[rows].tolist(), strict=True):
            path = self.pack.shard_paths[shard]
            try:
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    size = os.preadv(descriptor, [image.data], offset)
                finally:
                    os.close(descriptor)
            except OSError as error:
                raise UserError(f"Cannot read the shard {path}: {error.strerror}. {_REMEDY}") from error
            if size != image.size or zlib.crc32(image.data) != checksum:
                raise UserError(f"The shard {path} is truncated or altered near byte {offset:,}. {_REMEDY}")
        return pixels
