"""Label files that name images: CSV, TSV, lists with spaces, and JSON Lines."""

import posixpath
from collections import Counter
from itertools import chain, islice
from pathlib import Path

from hla_vit.errors import UserError, some
from hla_vit.packing.labels import EXPRESSIONS, canonical, number
from hla_vit.packing.readers.base import COLUMN_OPTIONS, PackOptions, Reader, Sample, Source
from hla_vit.packing.readers.columns import HEADINGS, Locate, Table, read_tables
from hla_vit.packing.readers.finder import ImageFinder
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.splits import split_in
from hla_vit.packing.tables import (
    Row,
    Rows,
    UnknownTable,
    cell,
    column_key,
    folder_name,
    names_an_image,
    read_rows,
    table_kind,
)
from hla_vit.registry import register

_MOST_LISTS_IN_A_FOLDER = 20  # More are notes on single images, such as landmarks.


def _rows(path: Path, options: PackOptions) -> Rows:
    """From the header, or from the first row of data where no header is known."""
    headings = [
        {column_key(name) for name in asked.split(",")}
        if asked and number(asked) is None
        else set(HEADINGS[role].split())
        for role, asked in (("path", options.path_column), ("label", options.label_column))
    ]

    def is_first(row: Row) -> bool:
        is_header = any(set(map(column_key, row)) & known for known in headings)
        return sum(map(bool, row)) > 1 and (is_header or any(map(names_an_image, row)))

    expected = "columns of image paths and labels. Name them with --path-column and --label-column"
    try:
        return read_rows(path, is_first, expected)
    except UnknownTable:
        if not split_in(path.name):
            raise
    return read_rows(path, lambda row: names_an_image(cell(row, 0)), expected)  # A split's list of paths.


def open_table(tree: Tree, name: str, options: PackOptions) -> Table:
    rows = _rows(Path(tree.path(name)), options)
    first = next(rows)
    if any(map(names_an_image, first[1])):
        return Table(name, None, chain([first], rows), options)
    return Table(name, first[1], rows, options)


def _is_label_file(tree: Tree, name: str, options: PackOptions, is_sorted: bool) -> bool:
    """A text file may be anything, so it counts only if its lines name images."""
    is_text = table_kind(name) in ("txt", "lst")
    try:
        top = [row for _, row in islice(_rows(Path(tree.path(name)), options), 20)]
    except UserError as error:
        if is_text or isinstance(error, UnknownTable):
            return False
        raise
    naming = sum(any(map(names_an_image, row)) for row in top)
    if is_text:
        if 2 * naming <= len(top) or "readme" in name.lower():
            return False
        # Beside class folders, long lines are landmarks or the like.
        return len(top[-1]) <= 3 or bool(options.label_column) or not is_sorted
    has_paths = naming or options.path_column or set(map(column_key, top[0])) & set(HEADINGS["path"].split())
    return bool(has_paths) and "submission" not in name.lower()


def label_files(tree: Tree, options: PackOptions) -> list[str]:
    if tree.single_file:
        return tree.tables
    texts = Counter(posixpath.dirname(name) for name in tree.tables if table_kind(name) == "txt")
    names = (
        name
        for name in tree.tables
        if table_kind(name) != "txt" or texts[posixpath.dirname(name)] <= _MOST_LISTS_IN_A_FOLDER
    )
    folders = set(map(folder_name, tree.images)) if tree.tables else ()
    is_sorted = any(canonical(folder) in EXPRESSIONS for folder in folders)
    return [name for name in names if _is_label_file(tree, name, options, is_sorted)]


def read_label_files(
    dataset: str, tree: Tree, tables: list[Table], options: PackOptions, lists_folder: str = ""
) -> Source:
    pictures = tree.with_images(options.images, lists_folder)
    finder = ImageFinder(pictures)

    def locator(table: Table) -> Locate:
        near, split_of_table = posixpath.dirname(table.name) if pictures is tree else "", split_in(table.name)

        def locate(row: Row, split: str | None) -> Sample:
            name, path = finder.find(cell(row, table.image), near, split or split_of_table)
            return Sample(name, None, "", path or "", problem=None if path else "missing file")

        return locate

    return read_tables(dataset, [(table, locator(table)) for table in tables], options)


@register("reader", "table")
class LabelFiles(Reader):
    rank = 30
    options = (*COLUMN_OPTIONS, "images", "trust")

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        return bool((tree.images or options.images or tree.single_file) and label_files(tree, options))

    def read(self, tree: Tree, options: PackOptions) -> Source:
        names = [tree.single_file] if tree.single_file else label_files(tree, options)
        if not names:
            raise UserError(f"{tree.source} has no table of paths and labels. Give the file itself.")
        # Several are one dataset if each is a split's, or if each folder has its own of one name.
        if not all(map(split_in, names)) and len(set(map(posixpath.basename, names))) > 1:
            raise UserError(
                f"{tree.source} has several label files ({some(names)}). Give the one to pack, or ignore "
                "them with --format folders."
            )
        source = read_label_files("table", tree, [open_table(tree, name, options) for name in names], options)
        source.may_contradict_folders = True
        return source
