"""What every reader takes and gives."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from PIL import Image

from hla_vit.data.images import BadImage, Box, crop, open_image
from hla_vit.errors import UserError
from hla_vit.packing.readers.tree import Tree

COLUMN_OPTIONS = ("path_column", "label_column", "split_column", "group_column", "box_columns", "rule")
READER_OPTIONS = {*COLUMN_OPTIONS, "images", "trust", "label_pattern"}
"""The options that only some readers use."""


@dataclass(frozen=True)
class PackOptions:
    """How to read a source, and how to store it. `hla-vit pack --help` describes each."""

    format: str = "auto"
    labels: str | None = None
    label_pattern: str | None = None
    rule: Literal["majority", "plurality"] | None = None
    classes: str | int | None = None
    images: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    box_columns: str | None = None
    trust: Literal["table", "folders"] | None = None
    group_pattern: str | None = None
    no_groups: bool = False
    resplit: bool = False
    detect: bool = False
    detector: str | None = None
    size: int = 112
    val_fraction: float | None = None
    seed: int | None = None
    max_skipped: float = 1.0
    workers: int | None = None
    overwrite: bool = False

    def given(self) -> set[str]:
        return {option.name for option in fields(self) if getattr(self, option.name) != option.default}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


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
    """With None, its folders decide, or it is carved."""
    label: str
    """As written: a name in any spelling, or a number."""
    file: str | Span
    box: Box | None = None
    votes: tuple[float, ...] | None = None
    group: str | None = None
    """The person or clip."""
    problem: str | None = None
    """Why the image is unusable, where the reader already knows. These count towards --max-skipped."""
    left_out: str | None = None
    """Why the image is left out on purpose. The summary counts equal reasons together."""
    line: int = 0
    """Of its row in a label file."""
    box_is_relative: bool = False
    """The box is in fractions of the image, not pixels."""
    affect: tuple[float, float] | None = None
    """Valence and arousal."""

    def open(self) -> Image.Image:
        """The image, cropped to its box."""
        if self.problem:
            raise BadImage(self.problem)
        image = open_image(self.file.read() if isinstance(self.file, Span) else self.file)
        if self.box is None:
            return image
        width, height = image.size if self.box_is_relative else (1, 1)
        left, top, right, bottom = self.box
        return crop(image, (left * width, top * height, right * width, bottom * height))


@dataclass
class Source:
    dataset: str
    samples: list[Sample]
    order: Mapping[int, str] | None = None
    """The meaning of label numbers, where the layout fixes it."""
    label_rule: str = "as given"
    vote_columns: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    group_origin: str | None = None
    """Where the samples' groups come from, for the summary."""
    is_ungrouped: bool = False
    """The dataset is known to name no people, so none are guessed."""
    default_classes: str | None = None
    """The --classes of the dataset's protocol."""
    balanced: bool = False
    may_contradict_folders: bool = False
    has_split_column: bool = False
    left_out: list[Sample] = field(default_factory=list)

    def leave_out(self, reason: Callable[[Sample], str | None]) -> None:
        """Moves each sample for which there is a reason to `left_out`."""
        kept = []
        for sample in self.samples:
            if why := reason(sample):
                self.left_out.append(sample._replace(left_out=why))
            else:
                kept.append(sample)
        self.samples = kept


class Reader:
    """A layout. Decorate a subclass with `@register("reader", NAME)`; NAME is then a --format.

    A reader only says which images there are and how they are labelled. Naming the labels, finding splits
    and groups that it leaves open, and listing the files that it did not use are done for it.
    """

    rank: ClassVar[int] = 0
    """Readers are tried from the lowest rank. Ours start at 1, so a plug-in's comes first."""
    options: ClassVar[tuple[str, ...]] = ()
    """Those of `READER_OPTIONS` that it uses. The others are refused."""
    names_dataset: ClassVar[bool] = False
    """Its --format also serves for a copy of the dataset in another reader's layout."""
    reads_archives: ClassVar[bool] = False
    """Its --format leaves archives packed."""

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        """Whether the files are in this layout. By default, only --format chooses the reader."""
        return False

    def read(self, tree: Tree, options: PackOptions) -> Source:
        raise NotImplementedError

    def adopt(self, source: Source, tree: Tree, options: PackOptions) -> None:
        """Sees what any reader read, and may add what it knows if that is a copy of its own dataset."""


def compile_pattern(option: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise UserError(f"{option} '{text}' is not a regular expression: {error}. Correct it.") from None


def captured(pattern: re.Pattern[str], path: str, role: str) -> str | None:
    """What `pattern` finds in a file's name, or else in its path: the group `role`, the first, or all."""
    if not (match := pattern.search(path.rpartition("/")[2]) or pattern.search(path)):
        return None
    return match[role if role in pattern.groupindex else min(1, pattern.groups)]


class Spill:
    """Images taken out of a container, in one scratch file that packing workers read by offset."""

    def __init__(self, scratch: Path) -> None:
        descriptor, self.path = tempfile.mkstemp(dir=scratch)
        self.file = open(descriptor, "wb")  # noqa: SIM115

    def __enter__(self) -> "Spill":
        return self

    def __exit__(self, *exception: object) -> None:
        self.file.close()

    def add(self, encoded: bytes) -> Span:
        return Span(self.path, self.file.tell(), self.file.write(encoded))
