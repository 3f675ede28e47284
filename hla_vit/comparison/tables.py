"""A comparison as people read it, and as files: HTML, Markdown, LaTeX, CSV and JSON."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hla_vit.comparison.paired import SIGNIFICANCE
from hla_vit.comparison.rows import Comparison, Pair, Row
from hla_vit.files import write_text
from hla_vit.outputs import check_folder, check_ours
from hla_vit.report.page import (
    Chart,
    Part,
    Section,
    Series,
    Table,
    as_latex,
    as_markdown,
    page_subject,
    write_page,
)
from hla_vit.text import printable, spreadsheet_text, without_secrets

SUBJECT = "comparison"
_MOST_SETTING_COLUMNS = 4
_MOST_SCORE_COLUMNS = 3
_MOST_PAIRS_SHOWN = 10
_COSTS = ("parameters", "flop_per_image", "seconds")
_VERDICTS = {True: "yes", False: "not shown", None: "needs more seeds"}


def starts_with(pattern: str) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        with path.open(encoding="utf-8") as file:
            return bool(re.match(pattern, file.readline(1000)))

    return matches


TABLE_FILES = {
    "tables.md": starts_with(r"# HLA-ViT's (experiments on |runs compared)"),
    "tables.tex": starts_with(r"% Needs \\usepackage\{booktabs\}\.\n"),
    "table.csv": starts_with(r"row,split,images,seeds,folds,parameters,flop_per_image,seconds,"),
}


def check_writable(folder: Path) -> None:
    check_folder(folder)
    page = folder / "report.html"
    check_ours([page], lambda path: page_subject(path) == SUBJECT)
    for name, is_ours in TABLE_FILES.items():
        check_ours([folder / name], is_ours)


def write_tables(folder: Path, title: str, sections: list[Section], subject: str = "") -> None:
    write_page(folder / "report.html", title, sections, subject)
    write_text(folder / "tables.md", as_markdown(title, sections))
    write_text(folder / "tables.tex", as_latex(sections))


def write_comparison(folder: Path, comparison: Comparison, subject: str = SUBJECT) -> None:
    write_tables(folder, "HLA-ViT's runs compared", sections_of(comparison), subject)
    write_text(folder / "table.csv", as_csv(comparison))


def shown(value: object) -> str:
    """A setting's value on one line."""
    if isinstance(value, dict):
        if "plugin" in value:
            return shown(f"{value['plugin']} {value['sha256'][:8]}")
        return ", ".join(f"{shown(name)} {shown(item)}" for name, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(shown, value)) or "none"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return printable(without_secrets(str(value))).replace("\n", " ")


def _column(values: list[Any]) -> list[str]:
    """Numbers are rounded, unless two would then look alike."""
    exact = [shown(value) for value in values]
    short = [f"{value:.3g}" if isinstance(value, float) else shown(value) for value in values]
    return short if len(set(short)) == len(set(exact)) else exact


def _is_share(metric: str) -> bool:
    return metric.endswith(("accuracy", "f1", "precision", "recall"))


def _number(score: float, metric: str) -> str:
    return f"{100 * score:.2f}" if _is_share(metric) else f"{score:.3f}"


def _words(metric: str) -> str:
    return " ".join(word.upper() if word in ("ccc", "rmse", "f1") else word for word in metric.split("_"))


def _score(row: Row, split: str, metric: str, over: str) -> str:
    summary = row.summary(split, metric) or {}
    numbers = [summary.get("mean"), summary.get(f"sd_{over}")]
    return " ± ".join(_number(number, metric) for number in numbers if number is not None) or "n/a"


def _with_prefix(count: float | None) -> str:
    if count is None:
        return "n/a"
    size, prefix = next((each for each in ((1e9, "G"), (1e6, "M")) if count >= each[0]), (1e3, "k"))
    return f"{count / size:.1f}{prefix}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "n/a"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _score_table(comparison: Comparison, settings: dict[str, list[str]], metrics: list[str]) -> Table:
    rows, split, metric = comparison.rows, comparison.split, comparison.metric
    over = "folds" if comparison.folds > 1 else "seeds"
    columns = {"": [row.name for row in rows]} | settings | {"seeds": [str(len(row.seeds)) for row in rows]}
    if split == "test":
        columns[f"val {_words(metric)}"] = [_score(row, "val", metric, over) for row in rows]
    for name in metrics:
        columns[f"{split} {_words(name)}"] = [_score(row, split, name, over) for row in rows]
        if name == metric and over == "folds" and any(len(row.seeds) > 1 for row in rows):
            columns["s.d. of seeds"] = [
                _score(row, split, name, "seeds").partition("± ")[2] or "n/a" for row in rows
            ]
    columns["parameters"] = [_with_prefix(row.cost("parameters")) for row in rows]
    columns["FLOPs"] = [_with_prefix(row.cost("flop_per_image")) for row in rows]
    columns["time"] = [_duration(row.cost("seconds")) for row in rows]
    return Table(list(columns), list(zip(*columns.values(), strict=True)), left=1 + len(settings))


def _pair_cells(pair: Pair, metric: str) -> list[str]:
    mean, low, high = (_number(number, metric) for number in pair.difference[:3])
    p_value = "< 0.001" if pair.adjusted_p < 0.001 else f"{pair.adjusted_p:.3f}"
    names = f"{pair.first.name} against {pair.second.name}"
    return [names, mean, f"{low} to {high}", p_value, _VERDICTS[pair.is_real]]


def pair_table(comparison: Comparison) -> Table:
    pairs = comparison.pairs
    if len(pairs) > _MOST_PAIRS_SHOWN:
        pairs = [pair for pair in pairs if pair.first is pairs[0].first]
    cells = [_pair_cells(pair, comparison.metric) for pair in pairs]
    return Table(["pair", "difference", "95% interval", "adjusted p", "real?"], cells)


def verdict(comparison: Comparison) -> str:
    """On the leader against each of the others."""
    leader = comparison.pairs[0].first
    sentences = {
        True: "{} is ahead of {}.",
        False: "There is no detectable difference between {} and {}.",
        None: "{} scored better than {}, but a single seed cannot show that its recipe is better.",
    }
    found = []
    for is_real, sentence in sentences.items():
        if names := [p.second.name for p in comparison.pairs if p.first is leader and p.is_real is is_real]:
            found.append(sentence.format(leader.name, ", ".join(names)))
    return " ".join(found)


def _method(comparison: Comparison) -> str:
    split, folds = comparison.split, comparison.folds
    images = f"{comparison.images:,} {split} images" if comparison.images else split
    if folds > 1:
        text = f"Scores are the mean ± standard deviation over {folds} folds, with {images} in all."
    else:
        text = f"Scores are the mean ± standard deviation over seeds, on {images}."
    text += " Accuracies are percentages. FLOPs are of one image's forward pass, and time is of one run."
    if split == "val":
        return f"{text} Val also chose each run's weights, so these scores are optimistic."
    return f"{text} Choose settings by val, and report test."


def score_chart(comparison: Comparison, xlabel: str = "row") -> Chart:
    split, metric = comparison.split, comparison.metric
    scale, unit = (100, " (%)") if _is_share(metric) else (1, "")
    over = "fold" if comparison.folds > 1 else "seed"
    scored = [(row.name, s) for row in comparison.rows if (s := row.scores(split, metric)) is not None]
    each = [(name, scale * x) for name, scores in scored for x in scores.mean(0 if over == "fold" else 1)]
    means = [(name, scale * scores.mean()) for name, scores in scored]
    series = [Series(each, f"one {over}", "#9aa3ad", joined=False), Series(means, "mean", "#1f6fb4", False)]
    return Chart(xlabel, f"{split} {_words(metric)}{unit}", series, title=f"The score of each {over}")


def sections_of(comparison: Comparison) -> list[Section]:
    settings = {name: _column(values) for name, values in comparison.differing().items()}
    fits = len(settings) <= _MOST_SETTING_COLUMNS
    metrics = list(dict.fromkeys([comparison.metric, *comparison.metrics(comparison.split)]))
    main, further = metrics[:_MOST_SCORE_COLUMNS], metrics[_MOST_SCORE_COLUMNS:]
    scores: list[Part] = [_score_table(comparison, settings if fits else {}, main), _method(comparison)]
    sections = [Section(f"Scores on {comparison.split}", [*scores, score_chart(comparison)])]
    if further:
        over = "folds" if comparison.folds > 1 else "seeds"
        cells = [
            [r.name, *(_score(r, comparison.split, name, over) for name in further)] for r in comparison.rows
        ]
        table = Table(["", *map(_words, further)], cells)
        sections.append(Section(f"Further scores on {comparison.split}", [table]))
    if not fits:
        names = [row.name for row in comparison.rows]
        cells = [[name, *values] for name, values in settings.items()]
        sections.append(Section("Settings that differ", [Table(["setting", *names], cells)]))
    if comparison.pairs:
        units = "folds" if comparison.folds > 1 else "images"
        method = (
            f"The test pairs the rows' {_words(comparison.metric)} on the same {units}, and allows for the "
            f"variation among both {units} and seeds. A difference is real if p is below {SIGNIFICANCE} "
            "after Holm's adjustment for all pairs of rows. The intervals are not adjusted."
        )
        sections.append(Section("Differences", [pair_table(comparison), verdict(comparison), method]))
    if comparison.notes:
        sections.append(Section("Notes", [shown(note) for note in comparison.notes]))
    return sections


def as_json(comparison: Comparison) -> dict[str, Any]:
    settings, splits = comparison.differing(), dict.fromkeys(["val", comparison.split])
    metrics = {split: comparison.metrics(split) for split in splits}
    rows = [
        {
            "name": row.name,
            "settings": {name: values[index] for name, values in settings.items()},
            "seeds": [runs[0].seed for runs in row.seeds],
            "runs": [str(run.folder) for run in row.runs],
        }
        | {name: row.cost(name) for name in _COSTS}
        | {split: {name: row.summary(split, name) for name in metrics[split]} for split in splits}
        for index, row in enumerate(comparison.rows)
    ]
    pairs = [
        {
            "first": pair.first.name,
            "second": pair.second.name,
            "difference": pair.difference.mean,
            "interval": [pair.difference.low, pair.difference.high],
            "test": pair.difference.test,
            "p_value": pair.difference.p_value,
            "adjusted_p": pair.adjusted_p,
            "real": pair.is_real,
        }
        for pair in comparison.pairs
    ]
    facts = {name: getattr(comparison, name) for name in ("split", "metric", "images", "folds", "notes")}
    return facts | {"rows": rows, "pairs": pairs}


def as_csv(comparison: Comparison) -> str:
    """With numbers unrounded, and scores as fractions."""
    whole, records = as_json(comparison), []
    against_first = {
        pair["second"]: pair for pair in whole["pairs"] if pair["first"] == comparison.rows[0].name
    }
    for row in whole["rows"]:
        record = {"row": row["name"], "split": whole["split"], "images": whole["images"]}
        record |= {"seeds": len(row["seeds"]), "folds": whole["folds"]} | {name: row[name] for name in _COSTS}
        for name, value in row["settings"].items():
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            record[spreadsheet_text(name)] = value if is_number else spreadsheet_text(shown(value))
        for split in ("val", "test"):
            for metric, summary in row.get(split, {}).items():
                for part in ("mean", "sd_seeds", "sd_folds"):
                    record[f"{split}_{metric}_{part}"] = (summary or {}).get(part)
        pair = against_first.get(row["name"], {})
        records.append(
            record | {"behind_first": pair.get("difference"), "adjusted_p": pair.get("adjusted_p")}
        )
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()
