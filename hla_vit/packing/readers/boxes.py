"""Face boxes in a table's columns."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hla_vit.data.images import Box
from hla_vit.errors import UserError, some
from hla_vit.packing.tables import Row, cell, column_key

_STYLES = ("xyxy", "xywh", "cxcywh")
_HEADINGS = [
    (style, headings.split())
    for style, choices in {
        "xyxy": (
            "left top right bottom",
            "xmin ymin xmax ymax",
            "minx miny maxx maxy",
            "x0 y0 x1 y1",
            "x1 y1 x2 y2",
            "l t r b",
            "xtl ytl xbr ybr",
            "startx starty endx endy",
            "xstart ystart xend yend",
        ),
        "cxcywh": ("cx cy w h", "xcenter ycenter width height", "centerx centery width height"),
        "xywh": (
            "x y w h",
            "x y width height",
            "left top width height",
            "x1 y1 w h",
            "x1 y1 width height",
            "l t w h",
            "left top w h",
            "xmin ymin w h",
            "xmin ymin width height",
        ),
    }.items()
    for headings in choices
]
_ADVICE = (
    "Give --box-columns STYLE:COLUMNS, such as xyxy:left,top,right,bottom or xywh:bbox (the styles are "
    f"{', '.join(_STYLES)}), or --box-columns none if the images are already cropped."
)


def to_box(cells: Sequence[str], style: str) -> Box | None:
    try:
        x, y, third, fourth = map(float, cells)
    except ValueError:
        return None
    if not math.isfinite(x + y + third + fourth):
        return None
    if style == "cxcywh":
        x, y = x - third / 2, y - fourth / 2
    return (x, y, third, fourth) if style == "xyxy" else (x, y, x + third, y + fourth)


class BoxColumns(NamedTuple):
    style: str
    columns: list[int]
    """Four, or one that holds four numbers."""

    def box(self, row: Row) -> Box | None:
        cells = [cell(row, column) for column in self.columns]
        if len(cells) == 1:
            return to_box(re.findall(r"[^\s,;()\[\]]+", cells[0]), self.style)
        return to_box([text.replace(",", ".") for text in cells], self.style)


def is_relative(box: Box) -> bool:
    """No face is under two pixels wide, so such a box is in fractions of the image."""
    return box[2] - box[0] < 2 and box[2] < 2


def find_box_columns(
    table: str, headings: Row, top: Sequence[Row], asked: str | None, column: Callable[[str], int]
) -> BoxColumns | None:
    """Those that the user named or the headings make evident. Boxes that cannot be read are refused."""
    if asked == "none":
        return None
    if asked:
        style, _, listed = asked.partition(":")
        if style not in _STYLES or len(listed.split(",")) not in (1, 4):
            raise UserError(f"--box-columns '{asked}' is not understood. {_ADVICE}")
        return BoxColumns(style, [column(name) for name in listed.split(",")])
    keys = [
        re.sub(r"^(face)?(bounding)?(b?box|bb|rect|roi)?(?=.)", "", column_key(name)) for name in headings
    ]
    suspects = [name for name in headings if re.search(r"box|^(face)?(rect|roi)", column_key(name))]
    for style, names in _HEADINGS:
        found = [name for name, key in zip(headings, keys, strict=True) if key in names]
        if set(names) <= set(keys) and "x3" not in keys:  # With x3, they are landmarks.
            boxes = BoxColumns(style, [keys.index(name) for name in names])
            # In fractions, x and y are as often the centre as the corner.
            if style != "xywh" or not any(is_relative(box) for row in top if (box := boxes.box(row))):
                return boxes
        if len(found) >= 3 and "x3" not in keys and not {"r", "g", "b"} <= set(keys):
            suspects += found
    if suspects:
        raise UserError(
            f"{table} seems to have face boxes ({some(dict.fromkeys(suspects), 4)}), but of which "
            f"kind? {_ADVICE}"
        )
    return None


def refuse_unnamed_boxes(table: str, top: Sequence[Row], free: Sequence[int]) -> None:
    """For a table without headings, in which four numbers in a row may be a box."""
    for start in free:
        run = BoxColumns("xyxy", list(range(start, start + 4)))
        if set(run.columns) <= set(free) and top and all(map(run.box, top)):
            raise UserError(f"Columns {start + 1} to {start + 4} of {table} may be face boxes. {_ADVICE}")
