"""The reports of a run and of an evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hla_vit.data.images import from_pixels
from hla_vit.evaluation.metrics import AFFECT, softmax
from hla_vit.evaluation.per_image import is_our_predictions, write_predictions
from hla_vit.evaluation.scoring import Scored
from hla_vit.outputs import check_ours
from hla_vit.report.page import (
    Chart,
    Heatmap,
    Link,
    Part,
    Picture,
    Section,
    Series,
    Table,
    is_our_page,
    write_page,
)
from hla_vit.text import percent, with_interval

REPORT_FILE, MISTAKES_FILE = "report.html", "mistakes.html"
_MISTAKES = 48
_LARGEST_HEATMAP = 30
_CLASS_SUMMARY = {
    "mean_class_accuracy": "mean class accuracy",
    "macro_f1": "macro-F1",
    "macro_precision": "macro precision",
}


def _confusions(classes: Sequence[str], confusion: Sequence[Sequence[int]]) -> Part:
    if len(classes) <= _LARGEST_HEATMAP:
        return Heatmap("true ↓ predicted →", classes, confusion)
    counts = np.array(confusion)
    np.fill_diagonal(counts, 0)
    commonest = np.argsort(-counts, axis=None, kind="stable")[:_LARGEST_HEATMAP]
    rows = [
        [classes[true], classes[predicted], f"{counts[true, predicted]:,}"]
        for true, predicted in (divmod(cell, len(classes)) for cell in commonest.tolist())
        if counts[true, predicted]
    ]
    return Table(["commonest mistakes: true", "predicted", "images"], rows, left=2)


def _decimal(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def _summary(scores: dict[str, Any]) -> dict[str, str]:
    """The main scores that are there, by heading."""
    count = scores["count"] if "accuracy" in scores else scores.get("affect", scores)["count"]
    cells = {"images": f"{count:,}"}
    if "accuracy" in scores:
        cells["accuracy"] = with_interval(scores)
    cells |= {heading: percent(scores[name]) for name, heading in _CLASS_SUMMARY.items() if name in scores}
    if affect := scores.get("affect"):
        for axis in AFFECT:
            cells |= {f"{axis} {name.upper()}": _decimal(affect[axis][name]) for name in ("rmse", "ccc")}
    return cells


def _summary_table(heading: str, by_name: Mapping[str, dict[str, Any]]) -> Table:
    rows = {name: _summary(scores) for name, scores in by_name.items()}
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    body = [[name, *(cells.get(column, "n/a") for column in columns)] for name, cells in rows.items()]
    return Table([heading, *columns], body)


def _overall(scores: dict[str, Any]) -> Table:
    accuracy, counterpart = "accuracy", "without copies of training images"
    other = scores["without_training_copies"]
    if overlap := scores.get("training_overlap"):
        if overlap["left_out"]:
            accuracy, counterpart = "accuracy without trained images", "with the trained images"
            other = scores["with_training_copies"]
        elif overlap["images"] == overlap["of"]:
            accuracy = "accuracy on trained images"
    rows = [[f"{accuracy}, {scores['count']:,} images", with_interval(scores)]]
    if other:
        rows.append([f"{counterpart}, {other['count']:,} images", with_interval(other)])
    rows += [[heading, percent(scores[name])] for name, heading in _CLASS_SUMMARY.items()]
    rows += [
        [name.replace("_", " "), f"{value:.4f}"]
        for name, value in scores["metrics"].items()
        if name not in _CLASS_SUMMARY
    ]
    if len(streams := [name for name in scores["streams"] if name != "fused"]) > 1:
        rows += [[f"{name} stream alone", percent(scores["streams"][name])] for name in streams]
    rows.append(["expected calibration error", percent(scores["calibration"]["expected_error"])])
    return Table(["measure", "value"], rows, left=2)


def _affect_table(affect: dict[str, Any]) -> Table:
    rows = [[axis, _decimal(affect[axis]["rmse"]), _decimal(affect[axis]["ccc"])] for axis in AFFECT]
    return Table(
        [f"{affect['count']:,} images", "RMSE", "CCC"], [*rows, ["mean", "", _decimal(affect["ccc"])]]
    )


def _class_details(scores: dict[str, Any]) -> list[Part]:
    by_class = [
        [name, f"{each['count']:,}", *(percent(each[key]) for key in ("precision", "recall", "f1"))]
        for name, each in scores["per_class"].items()
    ]
    reliability = [
        (100 * each["confidence"], 100 * each["accuracy"]) for each in scores["calibration"]["bins"]
    ]
    series = [Series([(0, 0), (100, 100)], "calibrated", "#9aa3ad"), Series(reliability, "this model")]
    return [
        Table(["class", "images", "precision", "recall", "F1"], by_class),
        _confusions(scores["classes"], scores["confusion"]),
        Chart("confidence (%)", "accuracy (%)", series, title="Calibration"),
    ]


def score_section(title: str, scores: dict[str, Any]) -> Section:
    parts: list[Part] = [*scores.get("notes", [])]
    if "accuracy" in scores:
        parts.append(_overall(scores))
    if "affect" in scores:
        parts.append(_affect_table(scores["affect"]))
    for key, heading in ("by_pack", "pack"), ("robustness", "robustness"):
        if key in scores:
            parts.append(_summary_table(heading, scores[key]))
    if "accuracy" in scores:
        parts += _class_details(scores)
    return Section(title, [*parts, Link("See the worst mistakes, with their faces.", MISTAKES_FILE)])


def curves_section(records: Sequence[dict[str, Any]]) -> Section:
    def chart(title: str, ylabel: str, names: Sequence[str], scale: float = 1) -> Chart:
        curves = {
            name: [(each["step"], scale * each[name]) for each in records if each.get(name) is not None]
            for name in names
        }
        series = [Series(points, name.replace("_", " ")) for name, points in curves.items() if points]
        return Chart("step", ylabel, series, title=title)

    terms = [name for name in records[-1] if name.startswith("loss_")] if records else []
    charts = [
        chart("Loss", "loss", ["loss", "val_loss"]),
        chart("Validation accuracy", "%", ["val_accuracy", "val_mean_class_accuracy"], 100),
        chart("Valence and arousal", "score", ["val_ccc", "val_valence_rmse", "val_arousal_rmse"]),
        chart("Terms of the loss", "loss", terms if len(terms) > 1 else []),
    ]
    return Section("Training", [each for each in charts if each.series])


def run_section(result: dict[str, Any]) -> Section:
    data = result["data"]
    synthetic = "The faces are synthetic cartoons, so the scores say nothing about real faces."
    return Section(
        "Run",
        [
            synthetic if data["synthetic"] else "",
            f"Preset {result['preset']}, {result['parameters'] / 1e6:.2f}M parameters, {result['steps']:,} "
            f"steps on {result['world_size']} x {result['device']} in {result['precision']}. The weights "
            f"are those of step {result['selected_step']:,} ({_selection(result)}).",
            f"Data: {data['dataset']}, labels: {data['label_rule']}, fingerprint {data['fingerprint']}. "
            f"{data['official_counts'] or ''}",
            f"Differences from the paper: {'; '.join(result['deviations_from_paper'])}.",
            *(
                f"The {each['part']} is from the plug-in {each['plugin']} (SHA-256 {each['sha256'][:12]})."
                for each in result["plugins"]
            ),
        ],
    )


def _selection(result: dict[str, Any]) -> str:
    metric = result["selected_by"].replace("_", " ")
    return "the last" if metric == "last" else f"the best val {metric}"


def check_reports(folder: Path, splits: Sequence[str]) -> None:
    """Refuses a folder where `write_reports` would replace someone else's file."""
    check_ours([folder / REPORT_FILE, folder / MISTAKES_FILE], is_our_page)
    check_ours([folder / f"predictions-{name}.parquet" for name in splits], is_our_predictions)


def write_reports(
    folder: Path, title: str, sections: Sequence[Section], splits: Mapping[str, Scored], subject: str = "run"
) -> None:
    """report.html can be shared. The faces, which are licensed, are only in mistakes.html."""
    write_page(folder / REPORT_FILE, title, sections, subject)
    mistakes = []
    for name, scored in splits.items():
        write_predictions(scored, folder / f"predictions-{name}.parquet")
        mistakes.append(Section(name, _mistakes(scored) or ["None."]))
    warning = Section(
        "Terms", ["These are the dataset's own images. Share this file only as its licence allows."]
    )
    write_page(folder / MISTAKES_FILE, f"{title}: the worst mistakes", [warning, *mistakes], subject)


def _mistakes(scored: Scored) -> list[Part]:
    wrong, captions = _confident_mistakes(scored) if scored.classes else _furthest_off(scored)
    sources = scored.split.columns("source")["source"].take(scored.rows[wrong]).to_pylist()
    return [
        Picture(from_pixels(pixels), [*caption, source])
        for pixels, caption, source in zip(
            scored.split.read(scored.rows[wrong]), captions, sources, strict=True
        )
    ]


def _confident_mistakes(scored: Scored) -> tuple[np.ndarray, list[list[str]]]:
    probabilities, classes = softmax(scored.fused), scored.classes
    wrong = np.flatnonzero(~scored.correct)
    wrong = wrong[np.argsort(-probabilities[wrong].max(1), kind="stable")][:_MISTAKES]
    return wrong, [
        [
            f"said {classes[probabilities[index].argmax()]} ({probabilities[index].max():.0%})",
            f"labelled {classes[scored.labels[index]]}",
        ]
        for index in wrong
    ]


def _furthest_off(scored: Scored) -> tuple[np.ndarray, list[list[str]]]:
    said, true = scored.affect, scored.true_affect
    if said is None or true is None:
        return np.empty(0, int), []
    distances = np.linalg.norm(said - true, axis=1)
    known = np.flatnonzero(np.isfinite(distances))
    wrong = known[np.argsort(-distances[known], kind="stable")][:_MISTAKES]
    return wrong, [
        [f"{axis} {said[index, i]:+.2f}, labelled {true[index, i]:+.2f}" for i, axis in enumerate(AFFECT)]
        for index in wrong
    ]


def model_card(result: dict[str, Any], classes: Sequence[str], origin: str, size: str) -> list[Section]:
    scores = {}
    for name in filter(result.get, ("val", "test")):
        scores[name] = result[name]
        scores |= {f"{name} of {pack}": own for pack, own in result[name].get("by_pack", {}).items()}
    use = []
    if all("accuracy" in each for each in scores.values()):
        use.append(f"It sorts faces into: {', '.join(classes)}.")
    if any("affect" in each for each in scores.values()):
        use.append("It rates each face's valence and arousal, from -1 to 1.")
    use.append(
        "Load it with hla_vit.load(FOLDER_OR_HUB_ID).predict(images), or run hla-vit predict. It sees "
        f"{size} crops; config.json holds the class order, preprocessing and framing."
    )
    terms = (
        f"Training started from {origin}. The terms of those weights and of the dataset carry over to this "
        "model. The published IR50 face weights, AffectNet and RAF-DB are for non-commercial research "
        "only."
    )
    limits = (
        "An expression label is how annotators read a picture. It is not a person's feeling, intent or "
        "character, and must not be used to judge anyone. Accuracy was not measured by age, gender or "
        "skin tone, and falls on images unlike the training data."
    )
    return [
        Section("Use", [" ".join(use)]),
        Section("Scores", [_summary_table("split", scores) if scores else "The run scored no split."]),
        Section("Data and protocol", run_section(result).parts),
        Section("Terms", [terms]),
        Section("Limits", [limits]),
    ]
