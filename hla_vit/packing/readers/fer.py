"""FER2013's CSV, alone or with the FERPlus votes, and the folders that Microsoft's script writes."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from hla_vit.errors import UserError
from hla_vit.packing.labels import ORDERS, number
from hla_vit.packing.readers.base import PackOptions, Reader, Sample, Source, Spill
from hla_vit.packing.readers.pixels import spill_pixels
from hla_vit.packing.readers.tree import ARCHIVE_SUFFIXES, Tree
from hla_vit.packing.splits import split_name
from hla_vit.packing.tables import UnknownTable, cell, filled_width, read_columns, read_rows
from hla_vit.registry import register

VOTE_COLUMNS = (*ORDERS["ferplus"].values(), "unknown", "NF")
PIXEL_FILE = r"(fer2013|icml_face_data)\.csv(\.(gz|bz2|xz|zip))?"
VOTE_FILE = r"fer2013new\.csv(\.(gz|bz2|xz))?"
FOLDER_LABELS = r"FER2013(Train|Valid|Test)/label\.csv"
_PIXEL_COLUMNS = ("emotion", "pixels", "Usage")
_SIDE = 48


def label_from_votes(votes: Sequence[float], rule: str) -> str | None:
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


def _pixel_file(tree: Tree) -> str | None:
    """By its usual names, or as a lone file with its headings."""
    if found := tree.named(PIXEL_FILE):
        return found[0]
    if tree.single_file and tree.tables and vote_file(tree):
        with suppress(UnknownTable):
            read_columns(Path(tree.path(tree.single_file)), _PIXEL_COLUMNS)
            return tree.single_file
    return None


def _faces(tree: Tree, spill: Spill) -> Iterator[Sample]:
    """With FER2013's own labels."""
    if not (name := _pixel_file(tree) or tree.single_file) or tree.named(VOTE_FILE) == [name]:
        raise UserError(f"{tree.source} has no fer2013.csv, which holds the pixels. Put it in that folder.")
    for row, (line, (label, pixels, usage)) in enumerate(read_columns(tree.container(name), _PIXEL_COLUMNS)):
        if not (split := split_name(usage)):
            raise UserError(
                f"{name}, line {line}: Usage is '{usage}', not Training, PublicTest or PrivateTest. "
                "If the file is cut short, download it again."
            )
        image, problem = spill_pixels(spill, pixels, _SIDE)
        yield Sample(
            f"row{row:05d}",
            split,
            label,
            image,
            problem=problem or (None if label else "no label"),
            line=line,
        )


def _votes(cells: Sequence[str], where: str) -> tuple[int, ...]:
    votes = tuple(count for count in map(number, cells) if count is not None and 0 <= count < 256)
    if len(votes) != len(VOTE_COLUMNS):
        raise UserError(f"{where}: expected ten vote counts, found '{','.join(cells)}'. Correct that row.")
    return votes


def _voted_source(samples: list[Sample], options: PackOptions, origin: str) -> Source:
    rule = options.rule or "majority"
    labelled = [sample._replace(label=label_from_votes(sample.votes or (), rule) or "") for sample in samples]
    source = Source("ferplus", labelled, None, f"{rule}, {origin}", VOTE_COLUMNS, is_ungrouped=True)
    source.leave_out(lambda sample: None if sample.label else f"images with no {rule} for an expression")
    return source


@register("reader", "fer2013")
class Fer2013(Reader):
    rank = 4

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        return bool(_pixel_file(tree))

    def read(self, tree: Tree, options: PackOptions) -> Source:
        with Spill(tree.scratch) as spill:
            samples = list(_faces(tree, spill))
        note = "These are FER2013's own labels. For FERPlus, put fer2013new.csv beside the CSV."
        return Source("fer2013", samples, ORDERS["fer2013"], notes=[note], is_ungrouped=True)


@register("reader", "ferplus")
class FerPlus(Reader):
    rank = 3
    options = ("rule",)

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        # Votes alone count too, so that the error names the missing file, unless an archive may hold it.
        alone = tree.named(VOTE_FILE) and not any(
            name.lower().endswith(ARCHIVE_SUFFIXES) for name in tree.others
        )
        return bool(vote_file(tree) and (_pixel_file(tree) or alone))

    def read(self, tree: Tree, options: PackOptions) -> Source:
        if not (path := vote_file(tree)):
            raise UserError(f"{tree.source} has no fer2013new.csv. Get it from github.com/microsoft/FERPlus.")
        vote_rows = list(read_columns(path, ("Usage", "Image name", *VOTE_COLUMNS)))
        samples = []
        with Spill(tree.scratch) as spill:
            # Only position joins the two files: the number in a name is not the row's.
            for row, (face, vote_row) in enumerate(zip_longest(_faces(tree, spill), vote_rows)):
                if not face or not vote_row or split_name(vote_row[1][0]) != face.split:
                    raise UserError(
                        f"{path.name} and the pixel file part ways at data row {row + 1:,}. They are joined "
                        "by position, so both must be whole and in their original order. Download them again."
                    )
                line, (_, name, *counts) = vote_row
                votes = _votes(counts, f"{path.name}, line {line}")
                samples.append(face._replace(source=name or face.source, votes=votes))
        return _voted_source(samples, options, "fer2013new.csv")


@register("reader", "ferplus-folders")
class FerPlusFolders(Reader):
    rank = 2
    options = ("rule",)

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        return bool(tree.images and tree.named(FOLDER_LABELS) and not _pixel_file(tree))

    def read(self, tree: Tree, options: PackOptions) -> Source:
        samples = []
        for table in tree.named(FOLDER_LABELS):
            folder = posixpath.dirname(table)
            rows = read_rows(
                Path(tree.path(table)),
                lambda row: len(row) > 10 and cell(row, 0).lower().endswith(".png"),
                "row of a PNG's name, its box and ten votes",
            )
            for line, row in rows:
                votes = _votes(row[: filled_width(row)][-10:], f"{table}, line {line}")
                split, file = split_name(posixpath.basename(folder)), tree.path(f"{folder}/{row[0]}")
                samples.append(Sample(row[0], split, "", file, votes=votes, line=line))
        return _voted_source(samples, options, "label.csv")
