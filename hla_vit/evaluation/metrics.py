"""Scores from logits and labels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hla_vit import registry
from hla_vit.registry import register

AFFECT = ("valence", "arousal")
_CALIBRATION_BINS = 10


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def cross_entropy(probabilities: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Of each image, against its class shares."""
    return -(shares * np.log(probabilities.clip(1e-300))).sum(1)


def wilson_interval(accuracy: float, count: int, z: float = 1.96) -> list[float]:
    """The 95% interval of an accuracy, from sampling the images alone."""
    centre = accuracy + z**2 / (2 * count)
    reach = z * math.sqrt(accuracy * (1 - accuracy) / count + z**2 / (4 * count**2))
    return [min(1.0, max(0.0, (centre + sign * reach) / (1 + z**2 / count))) for sign in (-1, 1)]


def accuracy_of(correct: np.ndarray) -> dict[str, Any]:
    if not len(correct):
        return {"accuracy": None, "count": 0, "interval": None}
    share = float(correct.mean())
    return {"accuracy": share, "count": len(correct), "interval": wilson_interval(share, len(correct))}


def _calibration(confidence: np.ndarray, correct: np.ndarray) -> dict[str, Any]:
    bin_of = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    bins = [
        {
            "confidence": float(confidence[rows].mean()),
            "accuracy": float(correct[rows].mean()),
            "count": int(rows.sum()),
        }
        for rows in (bin_of == index for index in np.unique(bin_of))
    ]
    error = sum(abs(each["confidence"] - each["accuracy"]) * each["count"] for each in bins) / len(correct)
    return {"expected_error": error, "bins": bins}


@register("metric", "accuracy")
def accuracy(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float((probabilities.argmax(1) == labels).mean())


@register("metric", "mean_class_accuracy")
def mean_class_accuracy(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """The mean recall of the classes that have images."""
    counts, hits = np.bincount(labels), np.bincount(labels, probabilities.argmax(1) == labels)
    return float((hits[counts > 0] / counts[counts > 0]).mean())


def _tallies(probabilities: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Hits, images and predictions of each class that has images or predictions, as in scikit-learn."""
    predicted, classes = probabilities.argmax(1), probabilities.shape[1]
    hits = np.bincount(labels, predicted == labels, classes)
    images, predictions = np.bincount(labels, minlength=classes), np.bincount(predicted, minlength=classes)
    return tuple(counts[images + predictions > 0] for counts in (hits, images, predictions))


@register("metric", "macro_f1")
def macro_f1(probabilities: np.ndarray, labels: np.ndarray) -> float:
    hits, images, predictions = _tallies(probabilities, labels)
    return float((2 * hits / (images + predictions)).mean())


@register("metric", "macro_precision")
def macro_precision(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """A class that is never predicted has a precision of 0."""
    hits, _, predictions = _tallies(probabilities, labels)
    return float((hits / predictions.clip(1)).mean())


def concordance(predicted: np.ndarray, true: np.ndarray) -> float:
    """Lin's concordance correlation coefficient (CCC). Two equal constants give 1."""
    covariance = ((predicted - predicted.mean()) * (true - true.mean())).mean()
    spread = predicted.var() + true.var() + (predicted.mean() - true.mean()) ** 2
    return float(2 * covariance / spread) if spread else 1.0


def affect_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, Any]:
    """From (image, 2) arrays, on the images whose true values are not NaN."""
    known = np.isfinite(true).all(1)
    if not known.any():
        return {name: {"rmse": None, "ccc": None} for name in AFFECT} | {"ccc": None, "count": 0}
    axes = {
        name: {"rmse": float(np.sqrt(((ours - theirs) ** 2).mean())), "ccc": concordance(ours, theirs)}
        for name, ours, theirs in zip(
            AFFECT, predicted[known].T.astype(float), true[known].T.astype(float), strict=True
        )
    }
    return axes | {"ccc": sum(each["ccc"] for each in axes.values()) / len(axes), "count": int(known.sum())}


def classification_scores(
    logits: np.ndarray,
    labels: np.ndarray,
    classes: list[str],
    metrics: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, Any]:
    """`metrics` are further registered ones, with their arguments."""
    probabilities, predicted = softmax(logits.astype(np.float64)), logits.argmax(1)
    confusion = np.bincount(labels * len(classes) + predicted, minlength=len(classes) ** 2).reshape(
        len(classes), -1
    )
    per_class = {
        name: {
            "count": int(count),
            "precision": float(hits / (guesses or 1)),
            "recall": float(hits / count),
            "f1": float(2 * hits / (count + guesses)),
        }
        for name, hits, count, guesses in zip(
            classes, confusion.diagonal(), confusion.sum(1), confusion.sum(0), strict=True
        )
        if count
    }
    return accuracy_of(predicted == labels) | {
        "mean_class_accuracy": mean_class_accuracy(probabilities, labels),
        "macro_f1": macro_f1(probabilities, labels),
        "macro_precision": macro_precision(probabilities, labels),
        "metrics": {
            name: float(
                registry.build(
                    "metric", name, arguments, probabilities=probabilities, labels=labels, classes=classes
                )
            )
            for name, arguments in (metrics or {}).items()
        },
        "loss": float(-np.log(probabilities[np.arange(len(labels)), labels].clip(1e-300)).mean()),
        "classes": classes,
        "per_class": per_class,
        "confusion": confusion.tolist(),
        "calibration": _calibration(probabilities.max(1), predicted == labels),
    }
