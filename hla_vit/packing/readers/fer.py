"""FER2013's CSV, alone or with the FERPlus votes, and the folders that Microsoft's script writes."""

import posixpath
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from hla_vit.errors import UserError
from hla_vit.packing.labels import ORDERS, number, split_name
from hla_vit.packing.readers.base import PackOptions, Sample, Source, Span, Spill
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.tables import cell, read_columns, read_rows

VOTE_COLUMNS = (*ORDERS["ferplus"].values(), "unknown", "NF")
PIXEL_FILE = r"(fer2013|icml_face_data)\.csv(\.(gz|bz2|xz|zip))?"
VOTE_FILE = r"fer2013new\.csv(\.(gz|bz2|xz))?"
FOLDER_LABELS = r"FER2013(Train|Valid|Test)/label\.csv"
_SIDE = 48


def label_from_votes(votes: Sequence[int], rule: str) -> str | None:
    if rule == "majority":
        votes = [count if count > 1 else 0 for count in votes]
    top = max(votes)
    winner = votes.index(top)
    enough = 2 * top > sum(votes) if rule == "majority" else top > 0
    return ORDERS["ferplus"].get(winner) if enough else None


def vote_file(tree: Tree) -> Path | None:
    """In the source, or beside it when the source is the CSV itself."""
    if found := tree.named(VOTE_FILE):
        return Path(tree.path(found[0]))
    beside = sorted(tree.root.glob("[Ff][Ee][Rr]2013[Nn][Ee][Ww].*")) if tree.single_file else []
    return beside[0] if beside else None


def _pixel_rows(tree: Tree) -> Iterator[tuple[str, str, bytes | None]]:
    """The split, FER2013's label and the image as PGM, or None for a malformed one."""
    if not (name := next(iter(tree.named(PIXEL_FILE)), tree.single_file)) or tree.named(VOTE_FILE) == [name]:
        raise UserError(f"{tree.source} has no fer2013.csv, which holds the pixels. Put it in that folder.")
    for line, (label, pixels, usage) in read_columns(Path(tree.path(name)), ("emotion", "pixels", "Usage")):
        if not (split := split_name(usage)):
            raise UserError(
                f"{name}, line {line}: Usage is '{usage}', not Training, PublicTest or PrivateTest. "
                "If the file is cut short, download it again."
            )
        try:
            values = np.fromstring(pixels, dtype=np.int32, sep=" ")
        except ValueError:
            values = np.zeros(0, np.int32)
        whole = values.size == _SIDE**2 and values.min() >= 0 and values.max() <= 255
        yield split, label, b"P5 48 48 255\n" + values.astype(np.uint8).tobytes() if whole else None


def _stored(spill: Spill, image: bytes | None) -> tuple[Span, str | None]:
    return spill.add(image or b""), None if image else "its row does not hold 2,304 values from 0 to 255"


def _votes(cells: Sequence[str], where: str) -> tuple[int, ...]:
    votes = tuple(count for count in map(number, cells) if count is not None and 0 <= count < 256)
    if len(votes) != len(VOTE_COLUMNS):
        raise UserError(f"{where}: expected ten vote counts, found '{','.join(cells)}'. Correct that row.")
    return votes


def _voted_source(samples: list[Sample], options: PackOptions, origin: str) -> Source:
    kept = [
        sample._replace(label=label)
        for sample in samples
        if (label := label_from_votes(sample.votes or (), options.rule))
    ]
    note = f"{len(samples) - len(kept):,} images have no {options.rule} for an expression and are left out."
    return Source("ferplus", kept, None, f"{options.rule}, {origin}", VOTE_COLUMNS, [note])


def read_fer2013(tree: Tree, options: PackOptions) -> Source:
    samples = []
    with Spill(tree.scratch) as spill:
        for row, (split, label, image) in enumerate(_pixel_rows(tree)):
            span, problem = _stored(spill, image)
            samples.append(Sample(f"row{row:05d}", split, label, span, problem=problem))
    note = "These are FER2013's own labels. For FERPlus, put fer2013new.csv beside the CSV."
    return Source("fer2013", samples, ORDERS["fer2013"], notes=[note])


def read_ferplus(tree: Tree, options: PackOptions) -> Source:
    if not (path := vote_file(tree)):
        raise UserError(f"{tree.source} has no fer2013new.csv. Get it from github.com/microsoft/FERPlus.")
    vote_rows = list(read_columns(path, ("Usage", "Image name", *VOTE_COLUMNS)))
    samples = []
    with Spill(tree.scratch) as spill:
        # Only position joins the two files: the number in a name is not the row's.
        for row, (pixel_row, vote_row) in enumerate(zip_longest(_pixel_rows(tree), vote_rows)):
            if not pixel_row or not vote_row or split_name(vote_row[1][0]) != pixel_row[0]:
                raise UserError(
                    f"{path.name} and the pixel file part ways at data row {row + 1:,}. They are joined by "
                    "position, so both must be whole and in their original order. Download them again."
                )
            (split, _, image), (line, (_, name, *counts)) = pixel_row, vote_row
            span, problem = _stored(spill, image)
            votes = _votes(counts, f"{path.name}, line {line}")
            samples.append(Sample(name or f"row{row:05d}", split, "", span, votes=votes, problem=problem))
    return _voted_source(samples, options, "fer2013new.csv")


def read_folders(tree: Tree, options: PackOptions) -> Source:
    samples = []
    for table in tree.named(FOLDER_LABELS):
        folder = posixpath.dirname(table)
        rows = read_rows(
            Path(tree.path(table)),
            lambda row: len(row) > 10 and cell(row, 0).lower().endswith(".png"),
            "row of a PNG's name, its box and ten votes",
        )
        for line, row in rows:
            votes = _votes(row[-10:], f"{table}, line {line}")
            split = split_name(posixpath.basename(folder))
            samples.append(Sample(row[0], split, "", tree.path(f"{folder}/{row[0]}"), votes=votes))
    return _voted_source(samples, options, "label.csv")
