"""A report as a list of sections, written as one self-contained HTML file, Markdown or LaTeX."""

import base64
import io
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from hla_vit.files import write_text
from hla_vit.text import printable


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


class Series(NamedTuple):
    points: Sequence[tuple[Any, float]]
    label: str = ""
    colour: str | None = None
    joined: bool = True


class Chart(NamedTuple):
    across: str
    up: str
    series: Sequence[Series]
    logarithmic: bool = False


class Picture(NamedTuple):
    image: Image.Image
    caption: Sequence[str]


Part = str | Table | Heatmap | Chart | Picture


class Section(NamedTuple):
    title: str
    parts: Sequence[Part]


def _chart_url(chart: Chart) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    style: Any = {
        "text.parse_math": chart.logarithmic,
        "svg.hashsalt": "",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with rc_context(style), warnings.catch_warnings(action="ignore"):
        figure = Figure((4.8, 3.2), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=chart.across, ylabel=chart.up, xscale="log" if chart.logarithmic else "linear")
        for series in chart.series:
            if series.points:
                look = ("-o" if len(series.points) < 30 else "-") if series.joined else "o"
                size = 3 if series.joined else 6
                axes.plot(
                    *zip(*series.points, strict=True),
                    look,
                    color=series.colour,
                    label=series.label,
                    ms=size,
                    alpha=0.85,
                )
        if len(axes.get_xticks()) > 5 and any(
            isinstance(x, str) for series in chart.series for x, _ in series.points
        ):
            axes.tick_params("x", labelrotation=45)
        axes.grid(alpha=0.25)
        if any(series.label for series in chart.series):
            figure.legend(
                frameon=False, loc="outside upper center", ncols=4, columnspacing=1, handletextpad=0.4
            )
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return _data_url("svg+xml", buffer)


def _picture_url(picture: Picture) -> str:
    picture.image.save(buffer := io.BytesIO(), "PNG")
    return _data_url("png", buffer)


def _data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hla_vit", "report"), autoescape=True, trim_blocks=True
    )
    environment.filters |= {
        "chart_url": _chart_url,
        "picture_url": _picture_url,
        "kind": lambda part: type(part).__name__,
    }
    write_text(
        path, printable(environment.get_template("page.html.jinja").render(title=title, sections=sections))
    )


def as_markdown(title: str, sections: Sequence[Section]) -> str:
    def text(raw: str) -> str:
        return re.sub(r"([\\`*|<>\[\]]|(?<!\w)_)", r"\\\1", raw)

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
