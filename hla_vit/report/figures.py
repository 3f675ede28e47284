"""What all figures share: their style, labels that stay apart, and the mark in their files."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from PIL import Image

from hla_vit.files import replacing

SUFFIXES = (".png", ".pdf", ".svg", ".jpg")
_STYLE: Any = {
    "text.parse_math": False,
    "svg.hashsalt": "",
    "pdf.fonttype": 42,  # Many publishers refuse matplotlib's default, Type 3 fonts.
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_LETTERS_PER_INCH, _LINES_PER_INCH, _LONGEST_LABEL = 11, 5, 32


@contextmanager
def new_figure(width: float, height: float, layout: Any = "constrained") -> Iterator[Any]:
    """A figure of so many inches, to be drawn and saved within the block."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # Of letters that the font lacks.
        yield Figure((width, height), layout=layout)


def shortened(label: str) -> str:
    """Keeps both ends, since like names often differ only in their last letters."""
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"


def space_ticks(axes: Any, positions: Sequence[Any]) -> None:
    """Chooses ticks on the x axis whose labels do not overlap. `positions` are all that were plotted."""
    from matplotlib import ticker

    if any(isinstance(position, str) for position in positions):
        _space_names(axes, [shortened(str(position)) for position in positions])
        return
    low, high = axes.get_xlim()
    decades = math.log10(high / low) if axes.get_xscale() == "log" else 0
    if decades >= 1:
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if decades < 2.5 else (1,), numticks=6))
    else:
        axes.xaxis.set_major_locator(
            ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=all(isinstance(x, int) for x in positions))
        )
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}" if 1000 <= x < 1e7 else f"{x:.4g}")
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())


def _space_names(axes: Any, labels: list[str]) -> None:
    width, height = axes.figure.get_size_inches()
    longest = max(map(len, labels))
    axes.set_xticks(range(len(labels)), labels)
    if len(labels) * (longest + 1) > _LETTERS_PER_INCH * (width - 1):
        axes.tick_params("x", labelrotation=90)
        axes.figure.set_size_inches(
            max(width, 1 + len(labels) / _LINES_PER_INCH), height + longest / _LETTERS_PER_INCH
        )


def add_legend(figure: Any, labels: Sequence[str]) -> None:
    """Above the axes, in as many columns as fit. The figure grows by the rows that this takes."""
    width, height = figure.get_size_inches()
    letters = max(map(len, labels)) + 5
    columns = max(1, min(len(labels), int(_LETTERS_PER_INCH * width / letters)))
    rows = math.ceil(len(labels) / columns)
    figure.set_size_inches(max(width, letters / _LETTERS_PER_INCH), height + (rows - 1) / _LINES_PER_INCH)
    figure.legend(
        frameon=False, loc="outside upper center", ncols=columns, columnspacing=1, handletextpad=0.4
    )


def save_figure(figure: Any, path: Path, mark: str, dpi: int = 110) -> None:
    suffix = path.suffix.lower()
    marking: dict[str, dict[str, Any]] = {
        ".png": {"metadata": {"Software": mark}},
        ".pdf": {"metadata": {"Creator": mark, "CreationDate": None}},
        ".svg": {"metadata": {"Creator": mark}},
        ".jpg": {"pil_kwargs": {"comment": mark}},
    }
    with replacing(path) as partial:
        figure.savefig(partial, format=suffix[1:], dpi=dpi, **marking[suffix])


def has_mark(path: Path, mark: str) -> bool:
    """The mark must be the file's own, not that of a figure of ours pasted into it."""
    suffix = path.suffix.lower()
    if suffix == ".pdf":
        content = path.read_bytes()
        return f"/Creator ({mark})".encode() in content and b"/Producer (Matplotlib" in content
    if suffix == ".svg":
        creator = ElementTree.parse(path).findtext("{*}metadata/{*}RDF/{*}Work/{*}creator/{*}Agent/{*}title")
        return creator == mark
    with Image.open(path, formats=["PNG", "JPEG"]) as image:
        return image.info.get("Software") == mark or image.info.get("comment") == mark.encode()
