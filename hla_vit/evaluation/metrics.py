"""Scores from logits and labels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hla_vit import registry
from hla_vit.registry import register

_CALIBRATION_BINS = 10


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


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


@register("metric", "macro_f1")
def macro_f1(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """As in scikit-learn: the mean F1 of the classes that have images or predictions."""
    predicted, classes = probabilities.argmax(1), probabilities.shape[1]
    hits = np.bincount(labels, predicted == labels, classes)
    totals = np.bincount(labels, minlength=classes) + np.bincount(predicted, minlength=classes)
    return float((2 * hits[totals > 0] / totals[totals > 0]).mean())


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
        name: {"count": int(count), "recall": float(hits / count), "f1": float(2 * hits / (count + guesses))}
        for name, hits, count, guesses in zip(
            classes, confusion.diagonal(), confusion.sum(1), confusion.sum(0), strict=True
        )
        if count
    }
    return accuracy_of(predicted == labels) | {
        "mean_class_accuracy": mean_class_accuracy(probabilities, labels),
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
