"""Scores a saved model on any pack, matching classes by name."""

from pathlib import Path
from typing import Any

import numpy as np

from hla_vit import registry
from hla_vit.data.index import Split
from hla_vit.errors import UserError, some
from hla_vit.evaluation import robustness
from hla_vit.evaluation.metrics import accuracy_of
from hla_vit.evaluation.notes import matching_notes, overlap_notes, pixel_notes
from hla_vit.evaluation.scoring import Distortion, Scored, model_labels, predict_rows
from hla_vit.evaluation.subset import listed_rows
from hla_vit.model.saved import TrainedModel


def evaluate(
    model: TrainedModel,
    split: Split,
    precision: str,
    batch_size: int,
    subset: Path | None = None,
    robustness_seed: int | None = None,
) -> tuple[Scored, dict[str, Any]]:
    """Every image's prediction, and the scores. Unless the split is one that the model's own run held out,
    the scores leave out the images that the model was trained on."""
    registry.require([("metric", name) for name in model.metrics], model.plugins)
    rows, extras = np.arange(len(split)), dict[str, Any]()
    if subset:
        rows, extras["subset"] = listed_rows(subset, split)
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

    def score(rows: np.ndarray, distort: Distortion | None = None) -> Scored:
        return Scored(model, split, rows, predict_rows(model, split, rows, precision, batch_size, distort))

    scored = score(known)
    trained, sets = scored.trained, model.trained_on.sets
    left_out = bool(trained.any() and not trained.all() and not _is_own_held_out(model, split))
    leading = scored.only(~trained) if left_out else scored
    overlap = {
        "images": int(trained.sum()),
        "of": len(known),
        "left_out": left_out,
        "complete": bool(sets) and all(each.is_recognisable_in(split) for each in sets),
    }
    extras |= {"training_overlap": overlap, "with_training_copies": accuracy_of(scored.correct)}
    if robustness_seed is not None:
        extras["robustness"] = {
            name: accuracy_of(score(leading.rows, distort).correct)
            for name, distort in robustness.distortions(split, robustness_seed).items()
        }
    notes = [*overlap_notes(model, split, overlap), *pixel_notes(model, split.pack), *matching_notes(extras)]
    return scored, leading.scores() | extras | {"notes": notes}


def _is_own_held_out(model: TrainedModel, split: Split) -> bool:
    learned = {name for each in model.trained_on.sets[-1:] for name in each.splits}
    return model.data_fingerprint == split.pack.fingerprint and learned.isdisjoint(split.names)
