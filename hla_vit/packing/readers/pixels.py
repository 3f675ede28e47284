"""Tables that hold each image's pixels in a column, as FER2013 does."""

import math
import statistics
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from hla_vit.errors import UserError, some
from hla_vit.packing.labels import ORDERS, number
from hla_vit.packing.readers.base import COLUMN_OPTIONS, PackOptions, Reader, Sample, Source, Span, Spill
from hla_vit.packing.readers.columns import Locate, Table, read_tables
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.splits import split_in
from hla_vit.packing.tables import Row, Rows, cell, column_key, read_rows, table_kind
from hla_vit.registry import register

_HEADINGS = {"pixels", "pixel", "pixelvalues", "pixeldata", "imagepixels"}
_PUNCTUATION = str.maketrans("[],", "   ")


def spill_pixels(spill: Spill, text: str, side: int) -> tuple[Span | str, str | None]:
    """Stores a square image, grey or RGB, that is written as numbers. Returns it, or the problem."""
    try:
        values = np.fromstring(
            text.translate(_PUNCTUATION) if "," in text or "[" in text else text, np.int32, sep=" "
        )
    except ValueError:
        values = np.zeros(0, np.int32)
    for magic, channels in ("P5", 1), ("P6", 3):
        if values.size == channels * side**2 > 1 and values.min() >= 0 and values.max() <= 255:
            return spill.add(
                f"{magic} {side} {side} 255\n".encode() + values.astype(np.uint8).tobytes()
            ), None
    return "", f"its row does not hold {side} by {side} pixels from 0 to 255"


def _side(table: Table) -> int:
    """That of most images. A row that is cut short may be a smaller square by chance."""
    size = statistics.mode(
        len(cell(row, table.image).translate(_PUNCTUATION).split()) for row in table.top[:9]
    )
    return math.isqrt(size if math.isqrt(size) ** 2 == size else size // 3)


def _rows(path: Path) -> Rows:
    return read_rows(path, lambda row: bool(_HEADINGS & set(map(column_key, row))), "column called pixels")


def _pixel_files(tree: Tree) -> Iterator[str]:
    for name in tree.tables:
        if tree.single_file or table_kind(name) in ("csv", "tsv"):
            try:
                _rows(Path(tree.path(name)))
            except UserError:
                continue
            yield name


@register("reader", "pixels")
class PixelTables(Reader):
    rank = 20
    options = tuple(option for option in COLUMN_OPTIONS if option != "path_column")

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        return any(_pixel_files(tree))

    def read(self, tree: Tree, options: PackOptions) -> Source:
        names = list(_pixel_files(tree))
        if len(names) > 1 and not all(map(split_in, names)):
            raise UserError(
                f"{tree.source} has several tables of pixels ({some(names)}). Give the one to pack."
            )
        tables, rows_so_far = [], count()
        with Spill(tree.scratch) as spill:
            for name in names:
                rows = _rows(Path(tree.path(name)))
                headings = next(rows)[1]
                column = next(index for index, text in enumerate(headings) if column_key(text) in _HEADINGS)
                table = Table(name, headings, rows, options, column)
                tables.append((table, self._locator(spill, table, rows_so_far)))
            source = read_tables("pixels", tables, options)
        # FER2013's heading, image size and numbers together fix the meaning of the labels.
        labelled = [table for table, _ in tables if table.label is not None]
        usable = [sample for sample in source.samples if not sample.problem]
        if (
            labelled
            and not options.labels
            and all(column_key(table.headings[table.label or 0]) == "emotion" for table in labelled)
            and all(_side(table) == 48 for table in labelled)
            and all(number(sample.label) in ORDERS["fer2013"] for sample in usable)
        ):
            source.dataset, source.order = "fer2013", ORDERS["fer2013"]
            source.notes.append("The table is laid out as FER2013's, so its numbers are read in that order.")
        return source

    def _locator(self, spill: Spill, table: Table, rows_so_far: Iterator[int]) -> Locate:
        side = _side(table)

        def locate(row: Row, split: str | None) -> Sample:
            image, problem = spill_pixels(spill, cell(row, table.image), side)
            return Sample(f"row{next(rows_so_far):05d}", None, "", image, problem=problem)

        return locate
