"""Columns that give a split as true or false, such as `is_test` and fastai's `is_valid`."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from hla_vit.packing.labels import words
from hla_vit.packing.splits import HELD_OUT, split_name
from hla_vit.packing.tables import Row, cell

_TRUE = {"1", "1.0", "true", "t", "yes", "y"}
_FALSE = {"", "0", "0.0", "false", "f", "no", "n"}


def find_split_flags(
    headings: Row,
    columns: Iterable[int],
    top: Sequence[Row],
    all_rows: Callable[[], Sequence[Row]],
    is_asked: bool,
) -> dict[int, str]:
    """The split that each such column marks."""
    flags = {}
    for column in columns:
        said = "".join(word for word in words(headings[column]) if word not in ("is", "in", "for", "flag"))
        if not (split := split_name(said) or split_name(said.removeprefix("is"))):
            continue
        if 2 * sum(cell(row, column).lower() in _TRUE | _FALSE for row in top) <= len(top):
            continue  # Such as `val` for valence.
        cells = [cell(row, column).lower() for row in all_rows()]
        true, false = (sum(text in kind for text in cells) for kind in (_TRUE, _FALSE))
        # Where most rows are "valid", the word means usable.
        means_usable = said.endswith("valid") and true > false and not is_asked
        if true and not means_usable:
            flags[column] = split
    return flags


def flagged_split(row: Row, flags: Mapping[int, str]) -> str:
    """The split that a row is marked as, or nothing. Unclear marks give a text that names no split."""
    cells = {column: cell(row, column).lower() for column in flags}
    if unclear := [text for text in cells.values() if text not in _TRUE and text not in _FALSE]:
        return unclear[0]
    return " and ".join(flags[column] for column, text in cells.items() if text in _TRUE)


def unflagged_split(flags: Mapping[int, str]) -> str | None:
    """The split of the rows that no column marks."""
    if not flags:
        return None
    return HELD_OUT if "train" in flags.values() else "train"
