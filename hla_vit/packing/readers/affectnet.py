"""AffectNet's two releases, and the protocol that papers apply to them."""

import io
import math
import posixpath
from functools import lru_cache
from pathlib import Path

import numpy as np

from hla_vit.data.images import IMAGE_SUFFIXES, Box
from hla_vit.errors import UserError
from hla_vit.packing.labels import EXPRESSIONS, ORDERS, number, split_in
from hla_vit.packing.readers.base import PackOptions, Sample, Source
from hla_vit.packing.readers.tree import ImageFinder, Tree
from hla_vit.packing.tables import Row, cell, column_key, is_table, read_rows

LIST_FILE = r"(training|validation)\.csv"
_COLUMNS = "subdirectoryfilepath facex facey facewidth faceheight faciallandmarks expression".split()


def list_files(tree: Tree) -> list[str]:
    """The first release's lists. Copies may have other names, and must still be cropped by their boxes."""
    names = tree.named(LIST_FILE) or list(filter(is_table, tree.names))
    return [name for name in names if _has_boxes(Path(tree.path(name)))]


def _has_boxes(path: Path) -> bool:
    try:
        return bool(next(read_rows(path, _starts_list, "")))
    except UserError:
        return False


def _starts_list(row: Row) -> bool:
    headerless = len(row) in range(7, 10) and row[0].lower().endswith(IMAGE_SUFFIXES)
    return set(_COLUMNS[:5]) <= set(map(column_key, row)) or (
        headerless and (";" in row[5] or row[5] == "NULL")
    )


def _box(cells: Row) -> Box | None:
    try:
        left, top, width, height = map(float, cells)
    except ValueError:
        return None
    return (left, top, left + width, top + height) if math.isfinite(left + top + width + height) else None


def read_first_release(tree: Tree, options: PackOptions) -> Source:
    pictures = tree.with_images(options.images, "manually_annotated_file_lists")
    finder = ImageFinder(pictures)
    samples = []
    for listing in {posixpath.basename(name): name for name in reversed(list_files(tree))}.values():
        columns, split = list(range(len(_COLUMNS))), split_in(listing)
        for _, row in read_rows(Path(tree.path(listing)), _starts_list, "header or row of AffectNet's list"):
            if _COLUMNS[0] in (keys := [column_key(text[:30]) for text in row]):
                columns = [keys.index(name) if name in keys else len(keys) for name in _COLUMNS]
                continue
            written, *edges, _landmarks, label = (cell(row, column) for column in columns)
            found, box = finder.find(written), _box(edges)
            problem = "missing file" if not found else None if box else "no face box"
            source = "/".join((found or written).split("/")[-2:])
            samples.append(Sample(source, split, label, pictures.path(found or ""), box, problem=problem))
    samples.sort(key=lambda sample: sample.split or "")
    return Source("affectnet", samples, ORDERS["affectnet"])


@lru_cache(64)
def _expression(content: bytes) -> int | None:
    """Cached because the 290,000 files have only a few distinct contents."""
    try:
        return number(str(np.load(io.BytesIO(content), allow_pickle=False).astype(str).item()))
    except (ValueError, EOFError):
        return None


def read_later_release(tree: Tree, options: PackOptions) -> Source:
    images = {name.rpartition(".")[0].lower(): name for name in tree.images if "images/" in name.lower()}
    samples = []
    for annotation in tree.ending("_exp.npy"):
        folder, _, file = annotation.rpartition("/")
        stem = posixpath.join(folder.rpartition("/")[0], "images", file[: -len("_exp.npy")])
        with open(tree.path(annotation), "rb", buffering=0) as stream:
            label = _expression(stream.read())
        image = images.pop(stem.lower(), None)
        problem = "missing file" if not image else "unreadable _exp.npy" if label is None else None
        samples.append(
            _later_sample(tree, image or f"{stem}.jpg", "" if label is None else str(label), problem)
        )
    samples += [_later_sample(tree, image, "", "no _exp.npy") for image in images.values()]
    return Source("affectnet", samples, ORDERS["affectnet"])


_split_of_folder = lru_cache(64)(split_in)


def _later_sample(tree: Tree, image: str, label: str, problem: str | None) -> Sample:
    folder, _, file = image.rpartition("/")
    split = _split_of_folder(f"{tree.root.name}/{folder}")
    # Ids repeat between the two sets.
    return Sample(f"{split or 'train'}_set/images/{file}", split, label, tree.path(image), problem=problem)


def apply_protocol(source: Source, options: PackOptions) -> None:
    """Keeps 7 or 8 expressions, and makes the released validation set the test set, as papers do."""
    wanted = {"", *EXPRESSIONS[: options.classes]}  # An unlabelled image stays, to be listed as skipped.
    kept = [sample for sample in source.samples if sample.label in wanted]
    if left_out := len(source.samples) - len(kept):
        hint = " (--classes 8 keeps contempt)" if options.classes == 7 else ""
        source.notes.append(f"{left_out:,} images outside the {options.classes} classes are left out{hint}.")
    if (splits := {sample.split for sample in kept}) >= {"val"} and "test" not in splits:
        kept = [sample._replace(split="test") if sample.split == "val" else sample for sample in kept]
        source.notes.append("AffectNet's released validation set is the test split, as in the papers.")
    source.samples, source.label_rule = kept, f"{options.classes} classes"
