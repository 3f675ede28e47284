"""Scores from logits and labels."""

import math
from typing import Any

import numpy as np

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
    accuracy = float(correct.mean())
    return {"accuracy": accuracy, "count": len(correct), "interval": wilson_interval(accuracy, len(correct))}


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


def classification_scores(logits: np.ndarray, labels: np.ndarray, classes: list[str]) -> dict[str, Any]:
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
        "mean_class_accuracy": float(np.mean([scores["recall"] for scores in per_class.values()])),
        "loss": float(-np.log(probabilities[np.arange(len(labels)), labels].clip(1e-300)).mean()),
        "classes": classes,
        "per_class": per_class,
        "confusion": confusion.tolist(),
        "calibration": _calibration(probabilities.max(1), predicted == labels),
    }
