"""Tables with a column for each class: one-hot labels, counts of votes, or shares."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from hla_vit.errors import UserError, some
from hla_vit.packing.labels import canonical, expression_in, words
from hla_vit.packing.tables import Row, cell
from hla_vit.text import folded

_NO_EXPRESSION = ("unknown", "nf")
_OTHER_CLASSES = {
    *_NO_EXPRESSION,
    *"other none uncertain unsure bored boredom calm confused confusion engaged pain tired excited".split(),
    *"frustrated frustration amused amusement anxious anxiety shame pride awe interest".split(),
}
_NOT_CLASSES = set("id fold age gender sex male female valence arousal intensity confidence".split())


def to_votes(text: str) -> float | None:
    """A number of votes or a share of them, for which an empty cell is 0. None for any other text."""
    text = folded(text)
    try:
        value = float({"": "0", "true": "1", "false": "0"}.get(text, text).replace(",", "."))
    except ValueError:
        return None
    if not math.isfinite(value) or value < 0:
        return None
    return int(value) if value.is_integer() else value


def find_vote_columns(
    table: str,
    headings: Row,
    top: Sequence[Row],
    all_rows: Callable[[], Sequence[Row]],
    numeric: list[int],
    has_label: bool,
) -> list[int]:
    """Among the `numeric` columns, those that name expressions and the user's own classes beside them."""
    named = [column for column in numeric if expression_in(headings[column])]
    columns = [
        column for column in numeric if column in named or _NOT_CLASSES.isdisjoint(words(headings[column]))
    ]
    if len(named) < 2:
        if has_label or len(columns) < 2 or not _is_one_hot(_values(top, columns)):
            return []
        return _without_flags(columns, _values(all_rows(), columns))
    first, last = named[0], named[-1]
    while first - 1 in columns:
        first -= 1
    while last + 1 in columns:
        last += 1
    certain: list[int] = []
    beside: list[int] = []
    for column in (column for column in columns if first <= column <= last):
        said = set(words(headings[column]))
        is_class = column in named or bool(said and said <= _OTHER_CLASSES) or _votes_for_one(said)
        (certain if is_class else beside).append(column)
    if not beside:
        return certain
    rows = all_rows()
    votes = _values(rows, certain)
    values = {column: each for column in beside if _fits(each := _values(rows, [column])[:, 0], votes)}
    if (own := _completing(votes.sum(1), values, certain)) is not None:
        return sorted(certain + own)
    if votes.max() <= 1:  # A flag that mostly marks rows which have a class is no class.
        values = {
            column: each for column, each in values.items() if each @ (votes.sum(1) < 1) > each.sum() / 2
        }
    if values:
        listed = ",".join(headings[column] for column in certain)
        raise UserError(
            f"In {table}, is {some(headings[column] for column in values)} a class like the columns beside "
            f"it? List the columns of votes, as in --label-column '{listed}', or name one column of labels."
        )
    return certain


def _votes_for_one(said: set[str]) -> bool:
    """Whether a heading is like `votes_smug`, and not like `max_votes`."""
    return len(said) == 2 and "votes" in said and said.isdisjoint(("max", "min", "num", "top", "all"))


def _values(rows: Sequence[Row], columns: Sequence[int]) -> np.ndarray:
    return np.array([[to_votes(cell(row, column)) or 0 for column in columns] for row in rows], float)


def _is_one_hot(values: np.ndarray) -> bool:
    return bool(np.isin(values, (0, 1)).all() and (values.sum(1) == 1).mean() > 0.5)


def _without_flags(columns: list[int], values: np.ndarray) -> list[int]:
    """A column such as `glasses` is no class, which shows in that more rows are one-hot without it."""
    totals = values.sum(1)
    return [
        column
        for column, each in zip(columns, values.T, strict=True)
        if (totals - each == 1).sum() <= (totals == 1).sum()
    ]


def _fits(values: np.ndarray, votes: np.ndarray) -> bool:
    """Whether a column's values are of the votes' kind and size, and sometimes next to nothing."""
    if (values % 1).any() and not (votes % 1).any():
        return False
    return bool(0 < values.max() <= 2 * votes.max() and values.min() <= votes.max() / 10)


def _completing(totals: np.ndarray, values: dict[int, np.ndarray], certain: list[int]) -> list[int] | None:
    """The fewest neighbours with which the rows have one total, as votes do. None if the totals vary."""
    left = [column for column in values if column < certain[0]][::-1]
    inside = [column for column in values if certain[0] < column < certain[-1]]
    right = [column for column in values if column > certain[-1]]

    def agreement(columns: list[int]) -> float:
        sums = totals + sum(values[column] for column in columns)
        usual = np.median(sums)
        return float(np.isclose(sums, usual, rtol=0.02).mean()) if usual else 0  # Shares are rounded.

    choices = [
        left[:before] + between + right[:after]
        for before, between, after in product(range(len(left) + 1), ([], inside), range(len(right) + 1))
    ]
    best = max(sorted(choices, key=len), key=agreement)
    return best if agreement(best) >= 0.9 else None


def class_names(headings: Sequence[str]) -> tuple[str, ...]:
    """`votes_happy` beside `votes_sad` is happiness, but `happy` and `not happy` are two classes."""
    expressions = [name for name in map(expression_in, headings) if name]
    if 1 < len(expressions) == len(set(expressions)):
        return tuple(expression_in(heading) or canonical(heading) for heading in headings)
    return tuple(map(canonical, headings))


def winner(votes: Sequence[float], names: Sequence[str], rule: str) -> str | None:
    top = max(votes)
    name = names[votes.index(top)]
    if votes.count(top) > 1 or name in _NO_EXPRESSION or (rule == "majority" and 2 * top <= sum(votes)):
        return None
    return name
