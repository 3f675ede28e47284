"""What every reader takes and gives."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from PIL import Image

from hla_vit.data.images import BadImage, Box, crop, open_image
from hla_vit.packing.labels import ORDERS, parse_order

RAFDB_IMAGE = r"(train|test)_\d+_aligned\.\w+"


@dataclass(frozen=True)
class PackOptions:
    """How to read a source, and how to store it. `hla-vit pack --help` describes each."""

    format: str = "auto"
    labels: str | None = None
    rule: Literal["majority", "plurality"] = "majority"
    classes: Literal[7, 8] = 7
    images: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    trust: Literal["table", "folders"] | None = None
    detect: bool = False
    detector: str | None = None
    size: int = 112
    val_fraction: float = 0.1
    seed: int = 0
    max_skipped: float = 1.0
    workers: int | None = None
    overwrite: bool = False


class Span(NamedTuple):
    """An encoded image inside a larger file."""

    file: str
    offset: int
    size: int

    def read(self) -> bytes:
        with open(self.file, "rb", buffering=0) as stream:
            return os.pread(stream.fileno(), self.size, self.offset)


class Sample(NamedTuple):
    source: str
    """The image's name in the dataset."""
    split: str | None
    label: str
    file: str | Span
    box: Box | None = None
    votes: tuple[int, ...] | None = None
    problem: str | None = None
    """Why the image is skipped, where the reader already knows."""
    box_is_relative: bool = False
    """The box is in fractions of the image, not pixels."""

    def open(self) -> Image.Image:
        """The image, cropped to its box."""
        if self.problem:
            raise BadImage(self.problem)
        image = open_image(self.file.read() if isinstance(self.file, Span) else self.file)
        if self.box is None:
            return image
        across, down = image.size if self.box_is_relative else (1, 1)
        left, top, right, bottom = self.box
        return crop(image, (left * across, top * down, right * across, bottom * down))


@dataclass
class Source:
    dataset: str
    samples: list[Sample]
    order: Mapping[int, str] | None = None
    """The meaning of label numbers, where the layout fixes it."""
    label_rule: str = "as given"
    vote_columns: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)


def has_rafdb_names(source: Source) -> bool:
    named = re.compile(rf"(^|/){RAFDB_IMAGE}$", re.IGNORECASE).search
    return all(named(sample.source) for sample in source.samples if not sample.problem)


def known_order(source: Source, options: PackOptions) -> Mapping[int, str] | None:
    """What fixes the meaning of label numbers, if anything does."""
    if options.labels:
        return parse_order(options.labels)
    # Kaggle's RAF-DB keeps the official file names and numbers; a copy that counts from 0 does not.
    kaggle_rafdb = {sample.label for sample in source.samples} <= set("1234567") and has_rafdb_names(source)
    return source.order or ORDERS.get("rafdb" if kaggle_rafdb else options.format)


class Spill:
    """Images taken out of a container, in one scratch file that packing workers read by offset."""

    def __init__(self, scratch: Path) -> None:
        self.path = str(scratch / "spilled-images")
        self.file = open(self.path, "ab")  # noqa: SIM115

    def __enter__(self) -> "Spill":
        return self

    def __exit__(self, *exception: object) -> None:
        self.file.close()

    def add(self, encoded: bytes) -> Span:
        return Span(self.path, self.file.tell(), self.file.write(encoded))
