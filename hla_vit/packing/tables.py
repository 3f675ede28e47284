"""Label files as people save them: any common separator, a BOM, blank rows, titles, stray quotes."""

import csv
import json
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from io import TextIOWrapper
from itertools import chain, islice
from lzma import LZMAError
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import fsspec.compression
import fsspec.utils

from hla_vit.data.images import IMAGE_SUFFIXES
from hla_vit.errors import UserError, first_line

Row = list[str]
Rows = Iterator[tuple[int, Row]]
"""Line numbers and rows."""

# The space comes last, because titles and cells hold spaces too.
_SEPARATORS = (",;\t|", " ")
_TITLE_ROWS, _LINES_IN_A_CELL = 30, 50
_IMAGE_NAME = rf"(?i:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_TABLE_NAME = re.compile(r"\.(csv|tsv|txt|lst|jsonl)(\.(gz|bz2|xz))?$", re.IGNORECASE)

csv.field_size_limit(2**31 - 1)  # A cell may hold an image's pixels.


class UnknownTable(UserError):
    """No row near the top of a file is what the reader looks for."""


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def table_kind(name: str) -> str | None:
    """csv, tsv, txt, lst or jsonl, whether or not the file is compressed."""
    match = _TABLE_NAME.search(name)
    return match[1].lower() if match else None


def names_an_image(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def folder_name(path: str) -> str:
    """Of the folder that holds the file, without those above it."""
    return path.rpartition("/")[0].rpartition("/")[2]


def cell(row: Row, column: int | None) -> str:
    return row[column] if column is not None and column < len(row) else ""


def filled_width(row: Row) -> int:
    """The number of cells up to the last that is not empty."""
    return next((width for width in range(len(row), 0, -1) if row[width - 1]), 0)


def as_text(value: object) -> str:
    """A value from JSON or Parquet as a CSV would hold it."""
    return "" if value is None else str(int(value) if isinstance(value, bool) else value).strip()


def flat_records(record: dict[str, Any]) -> list[dict[str, Any]]:
    """A nested record with keys such as `objects.bbox`, once for each of its face boxes."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
            value = {inner: [each.get(inner) for each in value] for inner in value[0]}
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": each for inner, each in value.items()}
        else:
            flat[key] = value
    lists = {key: value for key, value in flat.items() if isinstance(value, list) and value}
    boxes = [key for key in lists if "box" in str(key).lower() and isinstance(lists[key][0], list)]
    if not boxes:
        return [flat]
    count = len(lists[boxes[0]])
    per_face = {key: value for key, value in lists.items() if len(value) == count}
    return [flat | {key: value[face] for key, value in per_face.items()} for face in range(count)]


def read_rows(path: Path, is_first: Callable[[Row], bool], expected: str) -> Rows:
    """From the first row that `is_first` knows, which also shows the separator."""
    if table_kind(path.name) == "jsonl":
        rows = _json_rows(path)
        if is_first((header := next(rows))[1]):
            return chain([header], rows)
        raise UnknownTable(f"{path} has no {expected}.")
    lines = enumerate(_lines(path), 1)
    top = list(islice(lines, _TITLE_ROWS))
    for separators in _SEPARATORS:
        for start, (_, line) in enumerate(top):
            for separator in separators:
                if is_first(first := _cells(line, separator) or _unquoted(line, separator)):
                    # A line above that is an image's name is a row without a label, not a title.
                    bare = [(n, [text.strip()]) for n, text in top[:start] if names_an_image(text.strip())]
                    return chain(_rows(chain(top[start:], lines), separator, filled_width(first)), bare)
    raise UnknownTable(f"{path} has no {expected}.")


def read_columns(path: Path, names: tuple[str, ...]) -> Rows:
    """The cells under the given headings, whatever their order and case."""
    keys = [column_key(name) for name in names]
    rows = read_rows(
        path, lambda row: set(keys) <= set(map(column_key, row)), f"header with {', '.join(names)}"
    )
    header = [column_key(name) for name in next(rows)[1]]
    columns = [header.index(key) for key in keys]
    return ((line, [cell(row, column) for column in columns]) for line, row in rows)


def _lines(path: Path) -> Iterator[str]:
    decompress = fsspec.compression.compr[fsspec.utils.infer_compression(path.name.lower())]
    try:
        with path.open("rb") as raw, TextIOWrapper(decompress(raw, mode="r"), "utf-8-sig") as lines:
            yield from lines
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (OSError, EOFError, LZMAError, zlib.error, BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check that it is whole.") from error


def _rows(lines: Iterator[tuple[int, str]], separator: str, width: int) -> Rows:
    """A quoted cell may span lines, but never one that looks like a row, which a stray quote would hide."""
    ahead: deque[tuple[int, str]] = deque()
    while numbered := ahead.popleft() if ahead else next(lines, None):
        number, text = numbered
        if (row := _cells(text, separator)) is None:
            ahead.extend(islice(lines, _LINES_IN_A_CELL - len(ahead)))
            row, joined = _joined(text, (line for _, line in ahead), separator, width)
            for _ in range(joined):
                ahead.popleft()
        if any(row):
            yield number, row


def _joined(first: str, following: Iterable[str], separator: str, width: int) -> tuple[Row, int]:
    """The row that starts with an open quote, and how many more lines it takes."""
    text = first
    for count, line in enumerate(following, 1):
        cells = _unquoted(line, separator)
        if any(map(names_an_image, cells)) or len(cells) >= width:
            break
        text += line
        if row := _cells(text, separator):
            return row, count
    return _unquoted(first, separator), 0


def _cells(line: str, separator: str) -> Row | None:
    """None if a quote is left open."""
    if '"' not in line:
        return _unquoted(line, separator)
    ended = line.strip(" \r\n") + "\n"
    cells = next(csv.reader([ended], delimiter=separator, skipinitialspace=True))
    return None if cells[-1].endswith("\n") else [text.strip() for text in cells]


def _unquoted(line: str, separator: str) -> Row:
    line = line.replace('"', "")
    if separator != " ":
        return [text.strip() for text in line.split(separator)]
    # In `my photo.jpg happy`, the first space is part of the name. In `17 photo.jpg happy` it is not.
    if named := re.match(rf"\s*((?!\d+\s)\S.*?{_IMAGE_NAME})(\s+\S.*)", line):
        return [named[1], *named[2].split()]
    cells = line.split()
    is_one_path = cells and "/" in cells[0] and names_an_image(cells[-1])
    return [line.strip()] if is_one_path else cells


def _json_rows(path: Path) -> Rows:
    """JSON Lines as a header and rows."""
    records = []
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                records += [(number, record) for record in flat_records(dict(json.loads(line)))]
            except (ValueError, TypeError):
                raise UserError(
                    f"{path}, line {number} is not a JSON object. Correct or remove it."
                ) from None
    headings = list(dict.fromkeys(key for _, record in records for key in record))
    yield 0, headings
    for number, record in records:
        yield number, [as_text(record.get(key)) for key in headings]
