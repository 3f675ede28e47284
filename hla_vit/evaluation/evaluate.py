"""Scores a saved model on any pack, matching classes by name."""

from pathlib import Path
from typing import Any

import numpy as np

from hla_vit.data.index import Split
from hla_vit.errors import UserError, some
from hla_vit.evaluation import robustness
from hla_vit.evaluation.metrics import accuracy_of
from hla_vit.evaluation.scoring import Distortion, Scored, model_labels, predict_rows
from hla_vit.model.saved import TrainedModel


def evaluate(
    model: TrainedModel,
    split: Split,
    precision: str,
    batch_size: int,
    subset: Path | None = None,
    robustness_seed: int | None = None,
) -> tuple[Scored, dict[str, Any]]:
    rows, extras = np.arange(len(split)), dict[str, Any]()
    if subset:
        rows, extras["subset"] = robustness.listed_rows(subset, split)
    known = rows[model_labels(model, split)[rows] >= 0]
    if not len(known):
        raise UserError(
            f"The model's classes ({some(model.classes, 8)}) share no name with those of these images "
            f"({some(split.pack.classes, 8)}). Pack them under the same names, or fine-tune with "
            "--model.init."
        )
    if set(model.classes) != set(split.pack.classes):
        extras["unmatched_classes"] = {
            "only_in_data": [name for name in split.pack.classes if name not in model.classes],
            "only_in_model": [name for name in model.classes if name not in split.pack.classes],
            "images_left_out": len(rows) - len(known),
        }

    def score(distort: Distortion | None = None) -> Scored:
        return Scored(model, split, known, predict_rows(model, split, known, precision, batch_size, distort))

    if robustness_seed is not None:
        tests = robustness.distortions(split, robustness_seed)
        extras["robustness"] = {name: accuracy_of(score(distort).correct) for name, distort in tests.items()}
    scored = score()
    return scored, scored.scores() | extras
