"""The reports of a run and of an evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hla_vit.data.images import from_pixels
from hla_vit.evaluation.metrics import softmax
from hla_vit.evaluation.scoring import Scored
from hla_vit.report.page import Chart, Heatmap, Part, Picture, Section, Series, Table, write_page
from hla_vit.text import percent, with_interval

_MISTAKES = 48


def _caveats(scores: dict[str, Any]) -> list[str]:
    lines = []
    if subset := scores.get("subset"):
        lines.append(
            f"{subset['matched']:,} of the {subset['entries']:,} entries of {subset['file']} matched an "
            "image."
        )
    if unmatched := scores.get("unmatched_classes"):
        if names := unmatched["only_in_data"]:
            lines.append(
                f"The model lacks {', '.join(names)}: {unmatched['images_left_out']:,} images are left out."
            )
        if names := unmatched["only_in_model"]:
            lines.append(f"The data lack {', '.join(names)}: predicting that counts as a mistake.")
    return lines


def score_section(title: str, scores: dict[str, Any]) -> Section:
    overall = [
        [f"accuracy, {scores['count']:,} images", with_interval(scores)],
        ["mean class accuracy", percent(scores["mean_class_accuracy"])],
    ]
    if fresh := scores["without_training_copies"]:
        overall.append(
            [f"without copies of training images, {fresh['count']:,} images", with_interval(fresh)]
        )
    if len(scores["streams"]) > 2:
        overall += [
            [f"{name} stream alone", percent(scores["streams"][name])] for name in ("local", "global")
        ]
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
        *_caveats(scores),
        Table(["measure", "value"], overall, left=2),
        Table(["class", "images", "recall", "F1"], by_class),
        Heatmap("true ↓ predicted →", scores["classes"], scores["confusion"]),
        Chart("confidence (%)", "accuracy (%)", series),
    ]
    return Section(title, parts)


def curves_section(records: Sequence[dict[str, Any]]) -> Section:
    def series(name: str, scale: float = 1) -> Series:
        points = [
            (record["step"], scale * record[name]) for record in records if record.get(name) is not None
        ]
        return Series(points, name.replace("_", " ") * bool(points))

    accuracies = [series(name, 100) for name in ("val_accuracy", "val_mean_class_accuracy")]
    charts = [Chart("step", "loss", [series("loss"), series("val_loss")]), Chart("step", "%", accuracies)]
    return Section("Training", charts if accuracies[0].points else charts[:1])


def run_section(result: dict[str, Any]) -> Section:
    data = result["data"]
    return Section(
        "Run",
        [
            "The faces are synthetic cartoons, so the scores say nothing about real faces."
            * data["synthetic"],
            f"Preset {result['preset']}, {result['parameters'] / 1e6:.2f}M parameters, {result['steps']:,} "
            f"steps on {result['world_size']} x {result['device']} in {result['precision']}. The weights "
            f"are those of step {result['selected_step']:,} ({_selection(result)}).",
            f"Data: {data['dataset']}, labels: {data['label_rule']}, fingerprint {data['fingerprint']}. "
            f"{data['official_counts'] or ''}",
            f"Differences from the paper: {'; '.join(result['deviations_from_paper'])}.",
        ],
    )


def _selection(result: dict[str, Any]) -> str:
    metric = result["selected_by"].replace("_", " ")
    return "the last" if metric == "last" else f"the best val {metric}"


def write_reports(
    folder: Path, title: str, sections: Sequence[Section], splits: Mapping[str, Scored]
) -> None:
    """report.html can be shared. The faces, which are licensed, are only in mistakes.html."""
    write_page(folder / "report.html", title, sections)
    mistakes = []
    for name, scored in splits.items():
        scored.write_predictions(folder / f"predictions-{name}.parquet")
        mistakes.append(Section(name, _mistakes(scored) or ["None."]))
    warning = Section(
        "Terms", ["These are the dataset's own images. Share this file only as its licence allows."]
    )
    write_page(folder / "mistakes.html", f"{title}: the most confident mistakes", [warning, *mistakes])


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
