"""The experiments of Tian et al. (2024), and the figures that they report, in percent."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Row:
    label: str
    changes: dict[str, Any]
    reported: dict[str, float] = field(default_factory=dict)
    """By dataset."""


def _on_each(rafdb: float, ferplus: float, affectnet: float) -> dict[str, float]:
    return {"rafdb": rafdb, "ferplus": ferplus, "affectnet": affectnet}


def _variant(label: str, local_attention: bool, vit: bool, reported: dict[str, float]) -> Row:
    return Row(label, {"model.local_attention": local_attention, "model.vit": vit}, reported)


_WHOLE = _variant("HLA-ViT", True, True, _on_each(90.45, 90.13, 65.07))
_BY_LAMBDA = (87.83, 89.93, 90.21, 90.45, 89.03, 88.71, 88.53, 88.84, 88.66)

EXPERIMENTS: dict[str, tuple[str, list[Row]]] = {
    "table1": (
        "Table 1: the weight of the local loss",
        [
            Row(f"λ₁ = {n / 10}", {"model.lambda_local": n / 10}, {"rafdb": score})
            for n, score in enumerate(_BY_LAMBDA, 1)
        ],
    ),
    "figure3": (
        "Figure 3: the depth of the ViT",
        [Row(f"depth {n}", {"model.depth": n}, {"rafdb": 90.45} if n == 8 else {}) for n in (2, 4, 6, 8, 10)],
    ),
    "table2": ("Table 2: overall accuracy", [_WHOLE]),
    "table3": ("Table 3: accuracy by class", [_WHOLE]),
    "table4": (
        "Table 4: ablation",
        [
            _variant("baseline", False, False, _on_each(87.22, 87.14, 61.02)),
            _variant("ViT only", False, True, _on_each(90.16, 88.14, 63.84)),
            _variant("HLA only", True, False, _on_each(89.93, 88.23, 62.34)),
            _WHOLE,
        ],
    ),
}

_TABLE_3_COLUMNS = ("anger", "disgust", "fear", "happiness", "sadness", "surprise", "neutral", "mean")
RECALLS = {
    dataset: dict(zip(_TABLE_3_COLUMNS, recalls, strict=True))
    for dataset, recalls in {
        "rafdb": (89, 79, 73, 96, 82, 87, 93, 86),
        "ferplus": (86, 56, 62, 96, 81, 89, 91, 80),
        "affectnet": (57, 61, 60, 88, 61, 61, 67, 65),
    }.items()
}
