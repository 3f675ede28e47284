"""The reports of a run and of an evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hla_vit.data.images import from_pixels
from hla_vit.evaluation.metrics import softmax
from hla_vit.evaluation.scoring import Scored, is_our_predictions
from hla_vit.outputs import check_ours
from hla_vit.report.page import Chart, Heatmap, Part, Picture, Section, Series, Table, is_our_page, write_page
from hla_vit.text import percent, with_interval

REPORT_FILE, MISTAKES_FILE = "report.html", "mistakes.html"
_MISTAKES = 48
_LARGEST_HEATMAP = 30


def _confusions(classes: Sequence[str], confusion: Sequence[Sequence[int]]) -> Part:
    if len(classes) <= _LARGEST_HEATMAP:
        return Heatmap("true ↓ predicted →", classes, confusion)
    counts = np.array(confusion)
    np.fill_diagonal(counts, 0)
    commonest = np.argsort(-counts, axis=None, kind="stable")[:_LARGEST_HEATMAP]
    rows = [
        [classes[true], classes[predicted], f"{counts[true, predicted]:,}"]
        for true, predicted in zip(*np.unravel_index(commonest, counts.shape), strict=True)
        if counts[true, predicted]
    ]
    return Table(["commonest mistakes: true", "predicted", "images"], rows, left=2)


def score_section(title: str, scores: dict[str, Any]) -> Section:
    accuracy, counterpart = "accuracy", "without copies of training images"
    other = scores["without_training_copies"]
    if overlap := scores.get("training_overlap"):
        if overlap["left_out"]:
            accuracy, counterpart = "accuracy without trained images", "with the trained images"
            other = scores["with_training_copies"]
        elif overlap["images"] == overlap["of"]:
            accuracy = "accuracy on trained images"
    overall = [
        [f"{accuracy}, {scores['count']:,} images", with_interval(scores)],
        ["mean class accuracy", percent(scores["mean_class_accuracy"])],
    ]
    if other:
        overall.append([f"{counterpart}, {other['count']:,} images", with_interval(other)])
    overall += [[name.replace("_", " "), f"{value:.4f}"] for name, value in scores["metrics"].items()]
    if len(streams := [name for name in scores["streams"] if name != "fused"]) > 1:
        overall += [[f"{name} stream alone", percent(scores["streams"][name])] for name in streams]
    overall.append(["expected calibration error", percent(scores["calibration"]["expected_error"])])
    overall += [[name, with_interval(test)] for name, test in scores.get("robustness", {}).items()]
    by_class = [
        [name, f"{each['count']:,}", percent(each["recall"]), percent(each["f1"])]
        for name, each in scores["per_class"].items()
    ]
    reliability = [
        (100 * each["confidence"], 100 * each["accuracy"]) for each in scores["calibration"]["bins"]
    ]
    series = [Series([(0, 0), (100, 100)], "calibrated", "#9aa3ad"), Series(reliability, "this model")]
    parts: list[Part] = [
        *scores.get("notes", []),
        Table(["measure", "value"], overall, left=2),
        Table(["class", "images", "recall", "F1"], by_class),
        _confusions(scores["classes"], scores["confusion"]),
        Chart("confidence (%)", "accuracy (%)", series),
    ]
    return Section(title, parts)


def curves_section(records: Sequence[dict[str, Any]]) -> Section:
    def series(name: str, scale: float = 1) -> Series:
        points = [
            (record["step"], scale * record[name]) for record in records if record.get(name) is not None
        ]
        return Series(points, name.replace("_", " ") if points else "")

    accuracies = [series(name, 100) for name in ("val_accuracy", "val_mean_class_accuracy")]
    charts = [Chart("step", "loss", [series("loss"), series("val_loss")]), Chart("step", "%", accuracies)]
    if not accuracies[0].points:
        charts.pop()
    if len(terms := [name for name in records[-1] if name.startswith("loss_")] if records else []) > 1:
        charts.append(Chart("step", "terms of the loss", list(map(series, terms))))
    return Section("Training", charts)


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
        scored.write_predictions(folder / f"predictions-{name}.parquet")
        mistakes.append(Section(name, _mistakes(scored) or ["None."]))
    warning = Section(
        "Terms", ["These are the dataset's own images. Share this file only as its licence allows."]
    )
    write_page(folder / MISTAKES_FILE, f"{title}: the most confident mistakes", [warning, *mistakes], subject)


def _mistakes(scored: Scored) -> list[Part]:
    probabilities, classes = softmax(scored.fused), scored.model.classes
    wrong = np.flatnonzero(~scored.correct)
    wrong = wrong[np.argsort(-probabilities[wrong].max(1), kind="stable")][:_MISTAKES]
    sources = scored.split.columns("source")["source"].take(scored.rows[wrong]).to_pylist()
    return [
        Picture(
            from_pixels(pixels),
            [
                f"said {classes[probabilities[index].argmax()]} ({probabilities[index].max():.0%})",
                f"labelled {classes[scored.labels[index]]}",
                source,
            ],
        )
        for index, pixels, source in zip(wrong, scored.split.read(scored.rows[wrong]), sources, strict=True)
    ]


def model_card(result: dict[str, Any], classes: Sequence[str], origin: str, size: str) -> list[Section]:
    scores = [
        [name, f"{split['count']:,}", with_interval(split), percent(split["mean_class_accuracy"])]
        for name in ("val", "test")
        if (split := result.get(name))
    ]
    use = (
        f"It sorts faces into: {', '.join(classes)}. Load it with "
        f"hla_vit.load(FOLDER_OR_HUB_ID).predict(images), or run hla-vit predict. It sees {size} crops; "
        "config.json holds the class order, preprocessing and framing."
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
        Section("Use", [use]),
        Section("Scores", [Table(["split", "images", "accuracy", "mean class accuracy"], scores)]),
        Section("Data and protocol", run_section(result).parts),
        Section("Terms", [terms]),
        Section("Limits", [limits]),
    ]
