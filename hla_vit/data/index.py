"""A pack on disk: its manifest, its index, and checked random access to its pixels."""

import hashlib
import json
import os
import re
import zlib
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
from hla_vit.files import read_json, sha256_of

FORMAT = 1
MANIFEST_FILE, INDEX_FILE = "manifest.json", "index.parquet"
SKIPPED_FILE, CONTACT_SHEET_FILE = "skipped.csv", "contact-sheet.png"
SHARD_FILE = re.compile(r"(train|val|test)-\d+\.tar")
PACK_FILE = re.compile(
    "|".join([SHARD_FILE.pattern, MANIFEST_FILE, INDEX_FILE, SKIPPED_FILE, CONTACT_SHEET_FILE])
)
_REMEDY = "Copy the pack again, or rebuild it with `hla-vit pack --overwrite`."
_MANIFEST_KEYS = {"format", "dataset", "classes", "counts", "pixels", "index_sha256", "shards"}


def check_manifest(manifest: Any, origin: object) -> None:
    if not isinstance(manifest, dict) or not manifest.keys() >= _MANIFEST_KEYS:
        raise UserError(
            f"{origin} is not an hla-vit pack: its manifest is another's. Run `hla-vit pack` on it."
        )
    if manifest["format"] > FORMAT:
        raise UserError(f"{origin} was packed by a newer hla-vit. Upgrade to open it.")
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
        if folder.is_dir() and any(map(PACK_FILE.fullmatch, os.listdir(folder))):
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

    def count(self, split: str) -> int:
        return sum(self.manifest["counts"][split].values())

    def split(self, *names: str) -> "Split":
        """The images of one split, or of several together."""
        if not any(map(self.count, names)):
            raise UserError(f"{self.folder} has no {names[0]} split. Choose another with --split.")
        return Split(self, names)

    def verify(self) -> None:
        """Reads every byte."""
        for path, shard in zip(self.shard_paths, self.manifest["shards"], strict=True):
            if sha256_of(Path(path)) != shard["sha256"]:
                raise UserError(f"The shard {path} is altered: its checksum differs. {_REMEDY}")
        for name, counts in self.manifest["counts"].items():
            found = np.bincount(Split(self, (name,)).labels, minlength=len(self.classes))
            if dict(zip(self.classes, found.tolist(), strict=True)) != counts:
                raise UserError(f"The {name} counts in {self.folder / MANIFEST_FILE} are altered. {_REMEDY}")


@dataclass(frozen=True)
class Split:
    """Images by row number. Pixels stay in the page cache, so the ranks of a node share one copy."""

    pack: Pack
    names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.labels)

    def columns(self, *names: str) -> pa.Table:
        return pq.read_table(
            self.pack.folder / INDEX_FILE, columns=list(names), filters=[("split", "in", self.names)]
        )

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
        """Numbers that only copies of an image share, by kind. `picture` is of its stored pixels."""
        return {"picture": self.columns("picture")["picture"].to_numpy()}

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
        votes = votes[:, [voted.index(name) for name in self.pack.classes]].astype(np.float32)
        return votes / votes.sum(1, keepdims=True)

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
