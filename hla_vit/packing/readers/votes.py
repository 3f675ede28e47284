"""Tables with a column for each class: one-hot labels, counts of votes, or shares."""

import math
from collections.abc import Sequence
from itertools import chain

from hla_vit.packing.labels import canonical, expression_in
from hla_vit.packing.tables import Row, cell, column_key
from hla_vit.text import folded

_NO_EXPRESSION = ("unknown", "nf")
_MEASURES = {"age", "gender", "sex", "valence", "arousal", "intensity", "confidence"}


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


def find_vote_columns(headings: Row, top: Sequence[Row], numeric: list[int], has_label: bool) -> list[int]:
    """Among the `numeric` columns, those that name expressions or are one-hot, judged by the `top` rows."""
    values = {
        column: [to_votes(cell(row, column)) or 0 for row in top]
        for column in numeric
        if column_key(headings[column]) not in _MEASURES
    }
    named = [column for column in values if expression_in(headings[column])]
    if len(named) < 2:
        return list(values) if not has_label and len(values) > 1 and _is_one_hot([*values.values()]) else []
    # The user's own classes lie among the expressions or next to them.
    first, last, expressions = named[0], named[-1], [values[column] for column in named]
    while first - 1 in values and _fits(values[first - 1], expressions):
        first -= 1
    while last + 1 in values and _fits(values[last + 1], expressions):
        last += 1
    return [column for column in values if first <= column <= last]


def _is_one_hot(columns: list[list[float]]) -> bool:
    rows = list(zip(*columns, strict=True))
    return set(chain(*rows)) <= {0, 1} and 2 * sum(sum(row) == 1 for row in rows) > len(rows)


def _fits(values: list[float], expressions: list[list[float]]) -> bool:
    """Whether a column's values are of the expressions' kind and size, and sometimes next to nothing."""
    votes = list(chain(*expressions))
    if all(isinstance(value, int) for value in values) != all(isinstance(vote, int) for vote in votes):
        return False
    if set(votes) <= {0, 1}:
        return _is_one_hot([*expressions, values])
    return max(values) <= 2 * max(votes) and min(values) <= max(votes) / 10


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
