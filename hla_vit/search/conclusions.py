"""What the trials show, and what they don't."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from hla_vit.comparison.paired import SIGNIFICANCE
from hla_vit.comparison.rows import spread
from hla_vit.evaluation.metrics import classification_scores


def mean_and_spread(scores: Sequence[float]) -> str:
    if not scores:
        return "n/a"
    deviation = spread(scores)
    return f"{100 * statistics.mean(scores):.2f}" + ("" if deviation is None else f" ± {100 * deviation:.2f}")


def verdict(scores: dict[str, list[float]]) -> str:
    """On groups of reruns, by Tukey's test, which allows for having picked the best of several."""
    from scipy.stats import tukey_hsd

    groups = sorted(
        ((name, runs) for name, runs in scores.items() if len(runs) > 1), key=lambda g: -np.mean(g[1])
    )
    if len(groups) < 2:
        return "Too few reruns finished to compare anything."
    (leader, best), others = groups[0], groups[1:]
    with np.errstate(all="ignore"):
        p_values = tukey_hsd(*(runs for _, runs in groups)).pvalue[0, 1:]
    beaten = [name for (name, _), p_value in zip(others, p_values, strict=True) if p_value < SIGNIFICANCE]
    tied = [name for name, _ in others if name not in beaten]
    sentences = []
    if beaten:
        sentences.append(
            f"{leader} ({mean_and_spread(best)}) is ahead of {', '.join(beaten)} (p < {SIGNIFICANCE})."
        )
    if tied:
        sentences.append(f"There is no detectable difference between {leader} and {', '.join(tied)}.")
    return " ".join(sentences)


def fusion_sweep(run: Path, metric: str) -> list[tuple[float, float]]:
    """The val score at each weight of the local stream, from a finished run's saved logits."""
    if metric not in ("accuracy", "mean_class_accuracy"):
        return []
    table = pq.read_table(run / "predictions-val.parquet")
    streams = {name for name in table.column_names if name.endswith("_logits")}
    if streams != {"local_logits", "global_logits"}:
        return []
    classes = [column.name for column in table["local_logits"].type]
    labels = np.array([classes.index(name) for name in table["label"].to_pylist()])
    local, global_ = (np.stack(table[f"{stream}_logits"].flatten(), 1) for stream in ("local", "global"))
    weights = [step / 20 for step in range(21)]
    return [
        (w, classification_scores(w * local + (1 - w) * global_, labels, classes)[metric]) for w in weights
    ]
