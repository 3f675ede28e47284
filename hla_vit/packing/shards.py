"""Writes one WebDataset tar. Its PPM and PGM members are ordinary images that need no decoding."""

import hashlib
import json
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from hla_vit.config import PixelFormat
from hla_vit.data.faces import only_face
from hla_vit.data.images import BadImage, fitted
from hla_vit.data.index import netpbm_header
from hla_vit.packing.copies import looks_of
from hla_vit.packing.holdout import Holdout
from hla_vit.packing.readers.base import Sample
from hla_vit.text import folded, without_secrets

SAMPLES_PER_SHARD = 1024
_CHECKSUM = slice(148, 154)  # In a tar header: the sum of its bytes, in octal.
INDEX_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "split": pa.string(),
        "label": pa.string(),
        "source": pa.string(),
        "group": pa.string(),
        "shard": pa.string(),
        "offset": pa.int64(),
        "checksum": pa.uint32(),
        "picture": pa.int64(),
        "original": pa.int64(),
        "votes": pa.list_(pa.float32()),
        "valence": pa.float32(),
        "arousal": pa.float32(),
    }
)
DECODED = np.dtype([("position", np.int64), ("picture", np.int64), ("draw", np.float64), ("stored", bool)])

Numbered = tuple[int, Sample]
"""A sample and its position in the source, which is its key."""


@dataclass
class Written:
    rows: pa.Table
    record: dict[str, Any]
    skipped: dict[int, str]
    decoded: np.ndarray
    """A record of `DECODED` for each usable image, stored or withheld."""
    looks: bytes
    """A record of `LOOKS` for each of the same."""


def storable(text: str) -> str:
    """A name as a pack may keep it: valid UTF-8, and without the secrets of a URL."""
    text = text.encode(errors="backslashreplace").decode()
    return without_secrets(text) if "://" in text else text


def _key(position: int) -> str:
    return f"{position:08d}"


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha1(content, usedforsecurity=False).digest()[:8], signed=True)


@dataclass(frozen=True)
class ShardWriter:
    folder: Path
    classes: list[str]
    pixels: PixelFormat
    detector: Path | None

    def _decode(self, sample: Sample) -> tuple[bytes, int, bytes]:
        """The pixels to store, the hash of the original, and the face's looks."""
        image = sample.open()
        grey = image.convert("L")
        original = _hash(b"%d " % grey.width + grey.tobytes())
        if self.detector:
            image = only_face(image, self.detector)
            grey = image.convert("L")
        image = fitted(image, self.pixels)
        return image.tobytes(), original, looks_of(grey, image)

    def write(self, name: str, samples: Sequence[Numbered], holdout: Holdout | None) -> Written:
        """Stores the samples, except those that `holdout` is likely to want."""
        rows, skipped, decoded, all_looks = [], {}, [], []
        with (self.folder / name).open("wb", buffering=1 << 20) as file:
            tar = _Tar(file)
            for position, sample in samples:
                try:
                    pixels, original, looks = self._decode(sample)
                except BadImage as error:
                    skipped[position] = str(error)
                    continue
                picture = _hash(pixels)
                draw = holdout.draw(folded(sample.group or "") or original) if holdout else 0.0
                withheld = holdout is not None and holdout.is_likely(sample.label, draw)
                decoded.append((position, picture, draw, not withheld))
                all_looks.append(looks)
                if not withheld:
                    row = self._store(tar, _key(position), sample, pixels)
                    split = name.partition("-")[0]
                    rows.append(
                        row | {"split": split, "shard": name, "picture": picture, "original": original}
                    )
            tar.finish()
        if not rows:
            (self.folder / name).unlink()
        record = {"name": name, "count": len(rows), "bytes": tar.size, "sha256": tar.digest.hexdigest()}
        table = pa.Table.from_pylist(rows, INDEX_SCHEMA)
        return Written(table, record, skipped, np.array(decoded, DECODED), b"".join(all_looks))

    def _store(self, tar: "_Tar", key: str, sample: Sample, pixels: bytes) -> dict[str, Any]:
        """Adds a sample's members; returns its part of the index."""
        header = netpbm_header(self.pixels)
        facts: dict[str, Any] = {"label": sample.label, "source": storable(sample.source)}
        if sample.votes:
            facts["votes"] = sample.votes
        if sample.affect:
            facts["valence"], facts["arousal"] = sample.affect
        offset = tar.add(key, "pgm" if self.pixels.grey else "ppm", header + pixels) + len(header)
        tar.add(key, "cls", str(self.classes.index(sample.label)).encode())
        tar.add(key, "json", json.dumps(facts).encode())
        group = sample.group and storable(sample.group)
        return facts | {"key": key, "group": group, "offset": offset, "checksum": zlib.crc32(pixels)}


@lru_cache(1024)
def _header(suffix: str, size: int) -> tuple[bytes, int]:
    """The tar header of key 0, and its checksum less that key's share."""
    member = tarfile.TarInfo(f"{_key(0)}.{suffix}")
    member.size = size
    header = member.tobuf(tarfile.USTAR_FORMAT)
    return header, int(header[_CHECKSUM], 8) - sum(_key(0).encode())


class _Tar:
    """A tar that is hashed as it is written. Its members have no time or owner, so that packs repeat."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size, self.digest = file, 0, hashlib.sha256()

    def add(self, key: str, suffix: str, content: bytes) -> int:
        """Returns the offset of the content."""
        # Making each header with tarfile would take a tenth of the time of packing.
        template, checksum = _header(suffix, len(content))
        header = bytearray(key.encode() + template[len(key) :])
        header[_CHECKSUM] = b"%06o" % (checksum + sum(key.encode()))
        offset = self.size + len(header)
        self._write(b"".join((header, content, bytes(-len(content) % tarfile.BLOCKSIZE))))
        return offset

    def finish(self) -> None:
        self._write(bytes(2 * tarfile.BLOCKSIZE))

    def _write(self, content: bytes) -> None:
        self.size += self.file.write(content)
        self.digest.update(content)
