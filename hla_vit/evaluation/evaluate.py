"""Scores a saved model on any pack, matching classes by name."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hla_vit import registry
from hla_vit.data.index import Split
from hla_vit.errors import UserError, some
from hla_vit.evaluation import robustness
from hla_vit.evaluation.notes import affect_notes, matching_notes, overlap_notes, pixel_notes
from hla_vit.evaluation.scoring import (
    Distortion,
    Scored,
    batch_outputs,
    embedding_of,
    labels_among,
    predicted_classes,
    stacked,
)
from hla_vit.evaluation.subset import listed_rows
from hla_vit.model.saved import TrainedModel

_SILENCE_S = 10


def evaluate(
    model: TrainedModel,
    split: Split,
    precision: str,
    batch_size: int,
    subset: Path | None = None,
    robustness_seed: int | None = None,
    shared_classes: bool = False,
    embeddings: bool = False,
    say: Callable[[str], None] = lambda text: None,
) -> tuple[Scored, dict[str, Any]]:
    """Every image's prediction, and the scores. Unless the split is one that the model's own run held out,
    the scores leave out the images that the model was trained on. `say` hears of a long one's progress."""
    registry.require([("metric", name) for name in model.metrics], model.plugins)
    rows, extras = np.arange(len(split)), dict[str, Any]()
    if subset:
        rows, extras["subset"] = listed_rows(subset, split)
    classes, known = _scorable(model, split, rows, shared_classes)
    if classes and set(model.classes) != set(split.pack.classes):
        extras["unmatched_classes"] = {
            "only_in_data": [name for name in split.pack.classes if name not in model.classes],
            "only_in_model": [name for name in model.classes if name not in split.pack.classes],
            "images_left_out": len(rows) - len(known),
            "shared_only": shared_classes,
        }
    heard = time.monotonic()

    def score(rows: np.ndarray, task: str, distort: Distortion | None = None) -> Scored:
        nonlocal heard
        values, features = [], []
        for outputs in batch_outputs(model, split, rows, precision, batch_size, distort):
            values.append(stacked(outputs).cpu().numpy())
            if embeddings and not distort:
                features.append(embedding_of(outputs).cpu().numpy())
            if time.monotonic() >= heard + _SILENCE_S:
                heard, done = time.monotonic(), min(1, len(values) * batch_size / len(rows))
                say(f"Scoring {task}: {done:.0%} of {len(rows):,} images.")
        joined = np.concatenate(features) if features else None
        return Scored(model, split, rows, np.concatenate(values, 1), classes, joined)

    scored = score(known, " + ".join(split.names))
    trained, sets = scored.trained, model.trained_on.sets
    left_out = bool(trained.any() and not trained.all() and not _is_own_held_out(model, split))
    leading = scored.only(~trained) if left_out else scored
    overlap = {
        "images": int(trained.sum()),
        "of": len(known),
        "left_out": left_out,
        "complete": bool(sets) and all(each.is_recognisable_in(split) for each in sets),
    }
    extras |= {"training_overlap": overlap, "with_training_copies": scored.brief()}
    if robustness_seed is not None:
        extras["robustness"] = {
            name: score(leading.rows, f"with {name}", distort).brief()
            for name, distort in robustness.distortions(split, robustness_seed).items()
        }
    scores = leading.scores() | extras
    notes = [
        model.unfinished,
        *overlap_notes(model, split, overlap),
        *pixel_notes(model, split.pack),
        *matching_notes(extras),
        *affect_notes(model, scores),
    ]
    return scored, scores | {"notes": list(filter(None, notes))}


def _scorable(
    model: TrainedModel, split: Split, rows: np.ndarray, shared_only: bool
) -> tuple[list[str], np.ndarray]:
    """The classes to choose among, and the rows that can be scored."""
    classes = predicted_classes(model)
    known = rows[labels_among(classes, split)[rows] >= 0]
    if len(known):
        return [name for name in classes if name in split.pack.classes or not shared_only], known
    if model.network.config.has_affect and split.affect is not None and np.isfinite(split.affect[rows]).any():
        return [], rows
    if not classes:
        raise UserError(
            "This model predicts only valence and arousal, and these images have none. "
            "Give a pack that has them with --data."
        )
    raise UserError(
        f"The model's classes ({some(classes, 8)}) share no name with those of these images "
        f"({some(split.pack.classes, 8)}). Pack them under the same names, or fine-tune with --model.init."
    )


def _is_own_held_out(model: TrainedModel, split: Split) -> bool:
    learned = {name for each in model.trained_on.sets[-1:] for name in each.splits}
    return model.data_fingerprint == split.pack.fingerprint and learned.isdisjoint(split.names)
