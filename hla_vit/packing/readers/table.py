"""A CSV or TSV of image paths and labels."""

import os
import posixpath
from collections.abc import Iterator
from functools import cache
from itertools import chain
from pathlib import Path

from hla_vit.data.images import IMAGE_SUFFIXES
from hla_vit.errors import UserError, some
from hla_vit.packing.labels import EXPRESSIONS, canonical, names_for, number, split_in, split_name
from hla_vit.packing.readers.base import PackOptions, Sample, Source, known_order
from hla_vit.packing.readers.folders import split_and_rest
from hla_vit.packing.readers.tree import ImageFinder, Tree
from hla_vit.packing.tables import Row, UnknownTable, cell, column_key, is_table, read_rows

_HEADINGS = {
    "path": "path pth file filename filepath image img imagepath imgpath imagename imagefile photo picture",
    "label": "label labels expression emotion class classname category target",
    "split": "split set usage subset partition",
}


def find_column(role: str, headings: Row, asked: str | None, where: object) -> int | None:
    """The column that the user named, or the only one whose heading is evident."""
    keys = [column_key(heading) for heading in headings]
    if asked:
        if column_key(asked) in keys:
            return keys.index(column_key(asked))
        if (position := number(asked)) is not None and 1 <= position <= len(keys):
            return position - 1
        raise UserError(
            f"{where} has no column '{asked}'. Give --{role}-column a heading or a position from 1."
        )
    evident = [index for index, key in enumerate(keys) if key in _HEADINGS[role].split()]
    if len(evident) > 1:
        choices = " and ".join(f"'{headings[index]}'" for index in evident)
        raise UserError(f"In {where}, {choices} could each be the {role}. Choose with --{role}-column.")
    return evident[0] if evident else None


def _names_an_image(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def _rows(path: Path, options: PackOptions) -> Iterator[tuple[int, Row]]:
    """From the header, or from the first row of data where no header is known."""
    headings = [
        {column_key(asked)} if asked and number(asked) is None else set(_HEADINGS[role].split())
        for role, asked in (("path", options.path_column), ("label", options.label_column))
    ]

    def is_first(row: Row) -> bool:
        is_header = any(set(map(column_key, row)) & known for known in headings)
        return sum(map(bool, row)) > 1 and (is_header or any(map(_names_an_image, row)))

    expected = "columns of image paths and labels. Name them with --path-column and --label-column"
    return read_rows(path, is_first, expected)


def label_files(tree: Tree, options: PackOptions) -> list[str]:
    found = []
    for name in filter(is_table, tree.ending("sv", ".gz", ".bz2", ".xz")):
        try:
            next(_rows(Path(tree.path(name)), options))
        except UnknownTable:
            continue
        found.append(name)
    return found


def _entries(path: Path, options: PackOptions) -> Iterator[tuple[int, str, str, str]]:
    """The line, path, label and split of each row."""
    rows = _rows(path, options)
    top = next(rows)
    has_header = not any(map(_names_an_image, top[1]))
    first = next(rows, None) if has_header else top
    if first is None:
        raise UserError(f"{path} has a header but no rows. Add a row for each image.")
    headings = top[1] if has_header else [""] * len(top[1])
    image = find_column("path", headings, options.path_column, path)
    label = find_column("label", headings, options.label_column, path)
    split = find_column("split", headings, options.split_column, path)
    if image is None:
        image = _only([index for index, text in enumerate(first[1]) if _names_an_image(text)])
    if split is None and label != (
        guess := _only([i for i, text in enumerate(first[1]) if split_name(text)])
    ):
        split = guess
    if label is None:
        label = _only([index for index, text in enumerate(first[1]) if text and index not in (image, split)])
    if image is None or label is None:
        role = "path" if image is None else "label"
        raise UserError(
            f"Which column of {path} holds the {role}? It starts with: {some(top[1], 8)}. "
            f"Give --{role}-column a heading or a position from 1."
        )
    for line, row in chain([first], rows):
        if row != headings:
            yield line, cell(row, image), cell(row, label), "" if split is None else cell(row, split)


def _only(columns: list[int]) -> int | None:
    return columns[0] if len(columns) == 1 else None


def read(tree: Tree, options: PackOptions) -> Source:
    tables = [tree.single_file] if tree.single_file else label_files(tree, options)
    if not tables:
        raise UserError(f"{tree.source} has no CSV or TSV of paths and labels. Give the file itself.")
    if len(tables) > 1 and not all(map(split_in, tables)):
        raise UserError(f"{tree.source} has several label files ({some(tables)}). Give the one to pack.")
    pictures = tree.with_images(options.images)
    finder, place = ImageFinder(pictures), cache(split_and_rest)
    listed: dict[str, Sample] = {}
    for table in tables:
        near = posixpath.dirname(table) if pictures is tree else ""
        split_of_table = split_in(table) if len(tables) > 1 else None
        for line, written, label, split_text in _entries(Path(tree.path(table)), options):
            if split_text and not split_name(split_text):
                raise UserError(f"{table}, line {line}: the split '{split_text}' is not train, val or test.")
            split = split_name(split_text) or split_of_table
            written = written.replace("\\", "/")
            name = finder.find(written, near, split) or written or f"{table}, line {line}"
            sample = Sample(
                name,
                split or place(posixpath.dirname(name))[0],
                canonical(label),
                name if os.path.isabs(name) else pictures.path(name),
                problem=None if label else "no label",
            )
            if (earlier := listed.setdefault(name, sample)) != sample:
                raise UserError(
                    f"{table}, line {line}: {name} was already listed as {earlier.label} in "
                    f"{earlier.split or 'train'}. Remove one of the two rows."
                )
    source = Source("table", list(listed.values()))
    if not tree.single_file and (unlisted := len(set(pictures.images) - set(listed))):
        source.notes.append(f"{unlisted:,} images that {some(tables)} does not list are left out.")
    _settle_against_folders(source, options, tables[0])
    return source


def _settle_against_folders(source: Source, options: PackOptions, table: str) -> None:
    """Where images lie in class folders too, the two labels agree or the user says which is right."""
    folders = [posixpath.basename(posixpath.dirname(sample.source)) for sample in source.samples]
    labels = {sample.label for sample in source.samples}
    numbered = {folder for folder in set(folders) if number(folder) is not None}
    order = known_order(source, options)
    # Numbered folders may be people or batches; they are classes if they use the labels' numbers.
    classes = {
        folder for folder in set(folders) - numbered if canonical(folder) in {*labels, *EXPRESSIONS} - {""}
    }
    if numbered and set(map(canonical, numbered)) <= labels | set(map(str, order or ())):
        classes |= numbered
    if not classes or options.trust == "table":
        return
    names = names_for(classes | (set() if options.trust else labels), order)
    pairs = list(zip(source.samples, folders, strict=True))
    if options.trust == "folders":
        source.samples = [
            sample._replace(label=names[folder], problem=None) if folder in classes else sample
            for sample, folder in pairs
        ]
    elif clashes := [
        f"{sample.source} is listed as {names[sample.label]}"
        for sample, folder in pairs
        if folder in classes and sample.label and names[folder] != names[sample.label]
    ]:
        raise UserError(
            f"{table} contradicts the class folders for {len(clashes):,} images ({some(clashes, 2)}). "
            "Say which is right with --trust table or --trust folders."
        )
