"""Writes one WebDataset tar. Its PPM and PGM members are ordinary images that need no decoding."""

import hashlib
import io
import json
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from hla_vit.config import PixelFormat
from hla_vit.data.faces import only_face
from hla_vit.data.images import BadImage, to_pixels
from hla_vit.packing.readers.base import Sample

SAMPLES_PER_SHARD = 1024
INDEX_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "split": pa.string(),
        "label": pa.string(),
        "source": pa.string(),
        "shard": pa.string(),
        "offset": pa.int64(),
        "checksum": pa.uint32(),
        "picture": pa.int64(),
        "original": pa.int64(),
        "votes": pa.list_(pa.uint8()),
    }
)

Numbered = tuple[int, Sample]
"""A sample and its position in the source, which is its key."""


@dataclass
class Written:
    rows: pa.Table
    record: dict[str, Any]
    skipped: dict[int, str] = field(default_factory=dict)
    withheld: dict[int, int] = field(default_factory=dict)
    """The picture of each sample that was left out as a candidate for another split."""


@dataclass(frozen=True)
class ShardWriter:
    folder: Path
    classes: list[str]
    pixels: PixelFormat
    detector: Path | None

    def _decode(self, sample: Sample) -> tuple[bytes, int, int]:
        """The stored pixels, their hash, and the hash of the original."""
        whole = sample.open()
        image = only_face(whole, self.detector) if self.detector else whole
        pixels = to_pixels(image, self.pixels).tobytes()
        return pixels, hash_of(pixels), hash_of(b"%d " % whole.width + whole.convert("L").tobytes())

    def picture(self, sample: Sample) -> int | None:
        try:
            return self._decode(sample)[1]
        except BadImage:
            return None

    def write(self, name: str, split: str, samples: Sequence[Numbered], withhold: frozenset[int]) -> Written:
        suffix, magic = ("pgm", "P5") if self.pixels.grey else ("ppm", "P6")
        header = f"{magic}\n{self.pixels.size} {self.pixels.size}\n255\n".encode()
        rows, skipped, withheld = [], {}, {}
        tar = io.BytesIO()
        for position, sample in samples:
            try:
                pixels, picture, original = self._decode(sample)
            except BadImage as error:
                skipped[position] = str(error)
                continue
            if picture in withhold:
                withheld[position] = picture
                continue
            key = f"{position:08d}"
            source = sample.source.encode(errors="backslashreplace").decode()
            facts = {"label": sample.label, "source": source} | (
                {"votes": sample.votes} if sample.votes else {}
            )
            offset = _append(tar, f"{key}.{suffix}", header + pixels) + len(header)
            _append(tar, f"{key}.cls", str(self.classes.index(sample.label)).encode())
            _append(tar, f"{key}.json", json.dumps(facts).encode())
            row = (
                key,
                split,
                sample.label,
                source,
                name,
                offset,
                zlib.crc32(pixels),
                picture,
                original,
                sample.votes,
            )
            rows.append(dict(zip(INDEX_SCHEMA.names, row, strict=True)))
        tar.write(bytes(2 * tarfile.BLOCKSIZE))
        content = tar.getbuffer()
        if rows:
            (self.folder / name).write_bytes(content)
        record = {
            "name": name,
            "count": len(rows),
            "bytes": len(content),
            "sha256": hashlib.sha256(content).hexdigest(),
        }
        return Written(pa.Table.from_pylist(rows, INDEX_SCHEMA), record, skipped, withheld)


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha1(content, usedforsecurity=False).digest()[:8], signed=True)


def _append(tar: io.BytesIO, name: str, content: bytes) -> int:
    """Adds a member with no time or owner, so that packs repeat; returns its content's offset."""
    member = tarfile.TarInfo(name)
    member.size = len(content)
    tar.write(member.tobuf(tarfile.USTAR_FORMAT))
    offset = tar.tell()
    tar.write(content)
    tar.write(bytes(-len(content) % tarfile.BLOCKSIZE))
    return offset
