"""AffectNet's two releases, and the protocol that papers apply to them."""

import io
import posixpath
import re
from functools import lru_cache
from pathlib import Path

import numpy as np

from hla_vit.errors import UserError
from hla_vit.packing.affect import to_affect
from hla_vit.packing.labels import ORDERS, number, parse_order
from hla_vit.packing.readers.base import PackOptions, Reader, Sample, Source
from hla_vit.packing.readers.boxes import to_box
from hla_vit.packing.readers.finder import ImageFinder
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.splits import split_in
from hla_vit.packing.tables import Row, cell, column_key, filled_width, names_an_image, read_rows, table_kind
from hla_vit.registry import register

LIST_FILE = r"(training|validation)\.csv"
_ANNOTATION, _RATINGS = "_exp.npy", ("_val.npy", "_aro.npy")
_COLUMNS = (
    "subdirectoryfilepath facex facey facewidth faceheight faciallandmarks expression valence arousal".split()
)


@register("reader", "affectnet")
class AffectNet(Reader):
    rank = 1
    options = ("images",)
    names_dataset = True

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        if _is_later_release(tree):
            return True
        return bool((tree.images or options.images or tree.single_file) and _list_files(tree))

    def read(self, tree: Tree, options: PackOptions) -> Source:
        if not _is_later_release(tree):
            return Source("affectnet", _first_release(tree, options), ORDERS["affectnet"])
        if options.images:
            raise UserError("--images does not apply to AffectNet's later release. Leave it out.")
        return Source("affectnet", _later_release(tree), ORDERS["affectnet"])

    def adopt(self, source: Source, tree: Tree, options: PackOptions) -> None:
        """Keeps seven expressions, and makes the released validation set the test set, as papers do."""
        name = tree.root.name + (tree.single_file or tree.name)
        is_named = "affectnet" in column_key(name)
        # Other datasets are often renumbered in AffectNet's order, so the order alone proves nothing.
        is_copy = (
            options.labels
            and parse_order(options.labels) is ORDERS["affectnet"]
            and (
                is_named
                or all(re.search(r"(train|val)_set/images/", sample.source) for sample in source.samples)
            )
        )
        if not (is_copy or "affectnet" in (source.dataset, options.format)):
            if is_named:
                source.notes.append(
                    "This looks like a copy of AffectNet. Most copies are small subsets, whose scores are "
                    "not AffectNet scores. --format affectnet applies its protocol and compares the counts."
                )
            return
        source.dataset, source.order = "affectnet", source.order or ORDERS["affectnet"]
        source.default_classes, source.balanced, source.is_ungrouped = "7", True, True
        if "val" in (splits := {sample.split for sample in source.samples}) and "test" not in splits:
            source.samples = [
                sample._replace(split="test") if sample.split == "val" else sample
                for sample in source.samples
            ]
            source.notes.append("AffectNet's released validation set is the test split, as in the papers.")


def _list_files(tree: Tree) -> list[str]:
    """The first release's lists. Copies may have other names, and must still be cropped by their boxes."""
    names = tree.named(LIST_FILE) or [name for name in tree.tables if table_kind(name) in ("csv", "tsv")]
    return [name for name in names if _has_boxes(Path(tree.path(name)))]


def _has_boxes(path: Path) -> bool:
    try:
        return bool(next(read_rows(path, _starts_list, "")))
    except UserError:
        return False


def _starts_list(row: Row) -> bool:
    headerless = filled_width(row) in range(7, 10) and names_an_image(row[0])
    return set(_COLUMNS[:5]) <= set(map(column_key, row)) or (
        headerless and (";" in row[5] or row[5] == "NULL")
    )


def _first_release(tree: Tree, options: PackOptions) -> list[Sample]:
    finder = ImageFinder(tree.with_images(options.images, "manually_annotated_file_lists"))
    samples = []
    for listing in {posixpath.basename(name): name for name in reversed(_list_files(tree))}.values():
        columns, split = list(range(len(_COLUMNS))), split_in(listing)
        rows = read_rows(Path(tree.path(listing)), _starts_list, "header or row of AffectNet's list")
        for line, row in rows:
            if _COLUMNS[0] in (keys := [column_key(text[:30]) for text in row]):
                columns = [keys.index(name) if name in keys else len(keys) for name in _COLUMNS]
                continue
            written, *edges, _landmarks, label, valence, arousal = (cell(row, column) for column in columns)
            (name, path), box = finder.find(written), to_box(edges, "xywh")
            problem = (
                "missing file" if not path else "no face box" if not box else None if label else "no label"
            )
            source = "/".join(name.split("/")[-2:])
            samples.append(
                Sample(
                    source,
                    split,
                    label,
                    path or "",
                    box,
                    problem=problem,
                    line=line,
                    affect=to_affect((valence, arousal)),
                )
            )
    return sorted(samples, key=lambda sample: sample.split or "")


def _is_later_release(tree: Tree) -> bool:
    return any(name.lower().endswith(_ANNOTATION) for name in tree.names)


@lru_cache(64)
def _type_of(header: bytes) -> np.dtype:
    stream = io.BytesIO(header)
    np.lib.format.read_magic(stream)
    return np.lib.format.read_array_header_1_0(stream)[2]


def _annotation(path: str) -> str:
    """The one value in a .npy file, or nothing. np.load would parse the same few headers 870,000 times."""
    with open(path, "rb", buffering=0) as stream:
        content = stream.read()
    end = 10 + int.from_bytes(content[8:10], "little")
    try:
        value = np.frombuffer(content, _type_of(content[:end]), offset=end).item()
    except (ValueError, EOFError):
        return ""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _later_release(tree: Tree) -> list[Sample]:
    def sample(
        image: str, label: str, problem: str | None, affect: tuple[float, float] | None = None
    ) -> Sample:
        folder, _, file = image.rpartition("/")
        split = split_in(folder) or split_in(root)
        # Ids repeat between the two sets.
        return Sample(
            f"{split or 'train'}_set/images/{file}",
            split,
            label,
            tree.path(image),
            problem=problem,
            affect=affect,
        )

    images = {name.rpartition(".")[0].lower(): name for name in tree.images if "images/" in name.lower()}
    samples, root, rated = [], tree.name, set(tree.ending(*_RATINGS))
    for annotation in tree.ending(_ANNOTATION):
        folder, _, file = annotation.rpartition("/")
        stem = f"{folder.rpartition('/')[0]}/images/{file[: -len(_ANNOTATION)]}".lstrip("/")
        expression = number(_annotation(tree.path(annotation)))
        label = "" if expression is None else str(expression)
        ratings = [annotation[: -len(_ANNOTATION)] + suffix for suffix in _RATINGS]
        affect = (
            to_affect([_annotation(tree.path(name)) for name in ratings])
            if rated.issuperset(ratings)
            else None
        )
        image = images.pop(stem.lower(), None)
        problem = "missing file" if not image else None if label else "unreadable _exp.npy"
        samples.append(sample(image or f"{stem}.jpg", label, problem, affect))
    return samples + [sample(image, "", "no _exp.npy") for image in images.values()]
