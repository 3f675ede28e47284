"""Files such as `train.txt` and `test.txt` that give the splits of images which are labelled elsewhere."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from hla_vit.errors import UserError, some
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.splits import split_in
from hla_vit.packing.tables import Row, filled_width, names_an_image, read_rows
from hla_vit.text import folded

_MOST_LISTS = 40  # More are notes on single images, such as landmarks.


def listed_splits(tree: Tree, names: Sequence[str], may_conflict: bool) -> list[str | None]:
    """The split of each named image, or None where no list has it."""
    nothing: list[str | None] = [None] * len(names)
    lists = {
        Path(each.path(name)): split
        for each in tree.trees
        for name in each.tables
        if not (each.is_surroundings and "/" in name) and (split := split_in(posixpath.basename(name)))
    }
    if set(lists.values()) <= {"train"} or len(lists) > _MOST_LISTS:
        return nothing
    by_tail = defaultdict(set)
    for name in names:
        parts = _key(name).split("/")
        for start in range(len(parts)):
            by_tail["/".join(parts[start:])].add(name)
    splits, used, are_bare = defaultdict(set), [], True
    for path, split in lists.items():
        if rows := _rows(path, by_tail):
            used.append(path)
            are_bare = are_bare and filled_width(rows[0]) == 1
            for row in rows:
                for name in by_tail.get(_key(row[0]), ()):
                    splits[name].add(split)
    # A log's first column, of epochs, may name a few numbered images by chance.
    if {lists[path] for path in used} <= {"train"} or (not are_bare and 2 * len(splits) <= len(names)):
        return nothing
    if not may_conflict and (twice := [name for name in splits if len(splits[name]) > 1]):
        raise UserError(
            f"The lists {some(path.name for path in used)} put {len(twice):,} images in several splits "
            f"({some(sorted(twice))}). Name each image in one list, with its folder, or ignore the lists "
            "with --resplit."
        )
    return [min(splits.get(name, ()), default=None) for name in names]


def _key(written: str) -> str:
    path = folded(written).replace("\\", "/").removeprefix("./")
    return posixpath.splitext(path)[0] if names_an_image(path) else path


def _rows(path: Path, known: Mapping[str, object]) -> list[Row]:
    """Those of a list, most of which start with a known image. None of any other file."""
    try:
        rows = [row for _, row in read_rows(path, lambda row: bool(row) and _key(row[0]) in known, "images")]
    except UserError:
        return []
    if not rows or (filled_width(rows[0]) > 1 and names_an_image(rows[0][0])):
        return []  # A label file, which the user has passed over for another.
    return rows if 2 * sum(_key(row[0]) in known for row in rows) > len(rows) else []
