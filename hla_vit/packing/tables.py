"""Label files as people save them: any common separator, a BOM, blank rows, titles above the header."""

import csv
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import TextIOWrapper
from itertools import chain, islice
from lzma import LZMAError
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import fsspec.compression
import fsspec.utils

from hla_vit.errors import UserError, first_line

Row = list[str]
SEPARATORS = ",;\t|"
_TITLE_ROWS = 30


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def is_table(name: str) -> bool:
    return bool(re.search(r"\.(csv|tsv)(\.(gz|bz2|xz))?$", name.lower()))


def read_rows(
    path: Path, is_first: Callable[[Row], bool], expected: str, separators: str = SEPARATORS
) -> Iterator[tuple[int, Row]]:
    """Line numbers and rows, from the first row that `is_first` knows; that row shows the separator."""
    decompress = fsspec.compression.compr[fsspec.utils.infer_compression(path.name.lower())]
    try:
        with path.open("rb") as raw, TextIOWrapper(decompress(raw, mode="r"), "utf-8-sig") as lines:
            for skipped, line in enumerate(islice(lines, _TITLE_ROWS)):
                for separator in separators:
                    if is_first(_clean(next(_reader([line], separator), []))):
                        rows = _reader(chain([line], lines), separator)
                        yield from ((skipped + rows.line_num, row) for row in map(_clean, rows) if row)
                        return
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (OSError, EOFError, csv.Error, LZMAError, zlib.error, BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check that it is whole.") from error
    raise UnknownTable(f"{path} has no {expected}.")


class UnknownTable(UserError):
    """No row near the top of a file is what the reader looks for."""


def _reader(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _clean(row: Row) -> Row:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def cell(row: Row, column: int) -> str:
    return row[column] if column < len(row) else ""


def read_columns(path: Path, names: tuple[str, ...]) -> Iterator[tuple[int, Row]]:
    """Line numbers and the cells under the given headings, whatever their order and case."""
    keys = [column_key(name) for name in names]
    rows = read_rows(
        path, lambda row: set(keys) <= set(map(column_key, row)), f"header with {', '.join(names)}"
    )
    header = [column_key(name) for name in next(rows)[1]]
    columns = [header.index(key) for key in keys]
    return ((line, [cell(row, column) for column in columns]) for line, row in rows)
