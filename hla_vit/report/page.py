"""A report as a list of sections, written as one self-contained HTML file, Markdown or LaTeX."""

import base64
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from hla_vit.files import write_text
from hla_vit.outputs import MARK
from hla_vit.report.figures import add_legend, new_figure, space_ticks
from hla_vit.text import printable, without_secrets

_MARKED = re.compile(rf'<!doctype html>\n<html lang="en" data-generator="{MARK}" data-subject="(.*)">\n')
# Version 0.1.0 wrote no mark, but began every page in this way.
_UNMARKED = re.compile(
    r'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="viewport" .*\n<title>.*\n'
    r"<style>\n  body \{ font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; "
    r"max-width: 62rem; "
)


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1
    """How many columns are text; the others are numbers."""


class Heatmap(NamedTuple):
    """Counts, each shaded by its share of its row."""

    corner: str
    names: Sequence[str]
    counts: Sequence[Sequence[int]]
    title: str = "Confusion matrix"


class Series(NamedTuple):
    points: Sequence[tuple[Any, float]]
    label: str = ""
    colour: str | None = None
    joined: bool = True


class Chart(NamedTuple):
    xlabel: str
    ylabel: str
    series: Sequence[Series]
    logarithmic: bool = False
    title: str = ""

    @property
    def heading(self) -> str:
        return self.title or " against ".join(filter(None, (self.ylabel, self.xlabel)))


class Link(NamedTuple):
    """To another file of the same folder. Only an HTML page shows it."""

    text: str
    file: str


class Picture(NamedTuple):
    image: Image.Image
    caption: Sequence[str]


Part = str | Table | Heatmap | Chart | Link | Picture


class Section(NamedTuple):
    title: str
    parts: Sequence[Part]


def _chart_url(chart: Chart) -> str:
    with new_figure(4.8, 3.2) as figure:
        axes = figure.subplots()
        axes.set(xlabel=chart.xlabel, ylabel=chart.ylabel, xscale="log" if chart.logarithmic else "linear")
        for series in chart.series:
            if series.points:
                has_markers = not series.joined or len(series.points) < 30
                axes.plot(
                    *zip(*series.points, strict=True),
                    linestyle="-" if series.joined else "none",
                    marker="o" if has_markers else "none",
                    color=series.colour,
                    label=series.label,
                    markersize=3 if series.joined else 6,
                    alpha=0.85,
                )
        positions = dict.fromkeys(x for series in chart.series for x, _ in series.points)
        space_ticks(axes, list(positions))
        axes.grid(alpha=0.25)
        if labels := [series.label for series in chart.series if series.label and series.points]:
            add_legend(figure, labels)
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return _data_url("svg+xml", buffer)


def _picture_url(picture: Picture) -> str:
    picture.image.save(buffer := io.BytesIO(), "PNG")
    return _data_url("png", buffer)


def _data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def page_subject(path: Path) -> str | None:
    """The subject that `write_page` was given. None if there is no page of ours at `path`."""
    if not path.is_file():
        return None
    with path.open(encoding="utf-8", errors="replace") as file:
        head = file.read(4096)
    if marked := _MARKED.match(head):
        return marked[1]
    return "" if _UNMARKED.match(head) else None


def is_our_page(path: Path) -> bool:
    return page_subject(path) is not None


def write_page(path: Path, title: str, sections: Sequence[Section], subject: str = "") -> None:
    """`subject` goes in the page's mark, to tell it from a page of ours about something else."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hla_vit", "report"),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: without_secrets(value) if isinstance(value, str) else value,
    )
    environment.filters |= {
        "chart_url": _chart_url,
        "picture_url": _picture_url,
        "kind": lambda part: type(part).__name__,
    }
    template = environment.get_template("page.html.jinja")
    write_text(path, printable(template.render(title=title, sections=sections, mark=MARK, subject=subject)))


def as_markdown(title: str, sections: Sequence[Section]) -> str:
    def text(raw: str) -> str:
        return re.sub(r"([\\`*|<>\[\]]|(?<!\w)_)", r"\\\1", without_secrets(raw))

    blocks = [f"# {text(title)}"]
    for section in sections:
        blocks.append(f"## {text(section.title)}")
        for part in section.parts:
            if isinstance(part, Table):
                rule = ["---" if index < part.left else "---:" for index in range(len(part.headings))]
                blocks.append(
                    "\n".join(
                        f"| {' | '.join(map(text, row))} |" for row in (part.headings, rule, *part.rows)
                    )
                )
            elif isinstance(part, str) and part:
                blocks.append(text(part))
    return "\n\n".join(blocks) + "\n"


_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "[": "{[}",
        "]": "{]}",
    }
    | {"<": "$<$", ">": "$>$", "±": r"$\pm$", "λ": r"$\lambda$", "₁": "$_1$"}
)


def as_latex(sections: Sequence[Section]) -> str:
    lines = [r"% Needs \usepackage{booktabs}."]
    for section in sections:
        for part in section.parts:
            if isinstance(part, Table):
                head, *body = (
                    " & ".join(cell.translate(_LATEX) for cell in row) + r" \\"
                    for row in (part.headings, *part.rows)
                )
                columns = "l" * part.left + "r" * (len(part.headings) - part.left)
                lines += [r"\begin{table}\centering", rf"\caption{{{section.title.translate(_LATEX)}}}"]
                lines += [rf"\begin{{tabular}}{{{columns}}}\toprule", head, r"\midrule", *body]
                lines += [r"\bottomrule\end{tabular}", r"\end{table}", ""]
            elif isinstance(part, str) and part:
                lines += [part.translate(_LATEX), ""]
    return "\n".join(lines)
