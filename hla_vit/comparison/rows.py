"""Groups runs by recipe, makes sure that they were scored on the same images, and ranks them."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hla_vit.comparison.paired import SIGNIFICANCE, Difference, holm, paired_test
from hla_vit.comparison.runs import Run
from hla_vit.errors import UserError, some

_MOST_ROWS_FOR_ALL_PAIRS = 30


@dataclass
class Row:
    """The runs of one recipe."""

    seeds: list[list[Run]]
    """Each seed's runs, which are one for each fold, in order."""
    name: str = ""

    @property
    def runs(self) -> list[Run]:
        return [run for folds in self.seeds for run in folds]

    def scores(self, split: str, metric: str) -> np.ndarray | None:
        """As (seed, fold). None unless every run has that score."""
        scores = np.array([[run.scores(split).get(metric, math.nan) for run in runs] for runs in self.seeds])
        return None if np.isnan(scores).any() else scores

    def summary(self, split: str, metric: str) -> dict[str, float | None] | None:
        if (scores := self.scores(split, metric)) is None:
            return None
        return {
            "mean": float(scores.mean()),
            "sd_seeds": spread(scores.mean(1).tolist()),
            "sd_folds": spread(scores.mean(0).tolist()),
        }

    def cost(self, name: str) -> float | None:
        """A run's mean, over the runs that record it."""
        known = [run.result[name] for run in self.runs if run.result.get(name) is not None]
        return statistics.mean(known) if known else None


@dataclass(frozen=True)
class Pair:
    first: Row
    second: Row
    difference: Difference
    adjusted_p: float

    @property
    def is_real(self) -> bool | None:
        """None if the models differ, but a lone run cannot show that their recipes do."""
        if self.adjusted_p >= SIGNIFICANCE:
            return False
        return True if min(len(self.first.runs), len(self.second.runs)) > 1 else None


@dataclass(frozen=True)
class Comparison:
    split: str
    metric: str
    rows: list[Row]
    """The best comes first."""
    pairs: list[Pair]
    notes: list[str]
    apart: bool
    """Whether runs from different arguments have rows of their own."""

    @property
    def folds(self) -> int:
        return len(self.rows[0].seeds[0])

    @property
    def images(self) -> int | None:
        counts = [run.result[self.split].get("count") for run in self.rows[0].seeds[0]]
        return sum(counts) if all(counts) else None

    def metrics(self, split: str) -> list[str]:
        return list(
            dict.fromkeys(name for row in self.rows for run in row.runs for name in run.scores(split))
        )

    def differing(self) -> dict[str, list[Any]]:
        """Each row's value of the settings that are not the same in all rows."""
        recipes = [row.runs[0].settings for row in self.rows]
        names = dict.fromkeys(name for recipe in recipes for name in recipe)
        columns = {name: [recipe.get(name) for recipe in recipes] for name in names}
        found = {name: values for name, values in columns.items() if values.count(values[0]) < len(values)}
        if self.apart:
            return {"source": [row.runs[0].source for row in self.rows]} | found
        return found


def spread(scores: Sequence[float]) -> float | None:
    return statistics.stdev(scores) if len(scores) > 1 else None


def compare(
    runs: Sequence[Run], split: str | None = None, metric: str | None = None, apart: bool = False
) -> Comparison:
    notes: list[str] = []
    _check_same_data(runs)
    runs = _each_once(runs, apart, notes)
    split = _common_split(runs, split, notes)
    _check_same_images(runs, split)
    known = list(dict.fromkeys(name for run in runs for name in run.scores(split) if "rmse" not in name))
    metric = metric or ("accuracy" if "accuracy" in known else known[0])
    if metric not in known:
        raise UserError(f"These runs cannot be ranked by {metric}. Give --metric one of {', '.join(known)}.")
    rows = _grouped(runs, apart, notes)
    rows.sort(key=lambda row: _badness(row, split, metric))
    for index, row in enumerate(rows):
        row.name = chr(ord("A") + index) if len(rows) <= 26 else f"R{index + 1}"
    return Comparison(split, metric, rows, _tested_pairs(rows, split, metric, notes), notes, apart)


def _badness(row: Row, split: str, metric: str) -> float:
    if (scores := row.scores(split, metric)) is None:
        return math.inf
    return float(scores.mean() if metric == "vote_loss" else -scores.mean())


def _check_same_data(runs: Sequence[Run]) -> None:
    examples: dict[str, Run] = {}
    for run in runs:
        folds = f" in {run.folds} folds" if run.folds else ""
        examples.setdefault(f"the pack {run.result['data']['fingerprint']}{folds}", run)
    if len(examples) > 1:
        sets = some((f"{run.folder} on {data}" for data, run in examples.items()), 4)
        raise UserError(
            f"These runs were scored on different test sets, so they cannot be ranked: {sets}. Compare the "
            "runs of each set apart, or score the models on one pack with `hla-vit eval RUN --data PACK`."
        )


def _check_same_images(runs: Sequence[Run], split: str) -> None:
    """Two packs of the same images may know other people in them, and so be folded otherwise."""
    examples: dict[int | None, tuple[Run, pa.Table]] = {}
    for run in runs:
        if (table := run.predictions(split)) is not None:
            images = table.select(["key", "source", "label"])
            first, its_images = examples.setdefault(run.fold, (run, images))
            if not images.equals(its_images):
                raise UserError(
                    f"{first.folder} and {run.folder} were scored on different test sets: their "
                    f"predictions-{split}.parquet list other images or labels. Leave one of them out."
                )


def _each_once(runs: Sequence[Run], apart: bool, notes: list[str]) -> list[Run]:
    """A copy of a run, or a repeat on the same seed, says nothing new and would shrink the spread."""
    originals: dict[tuple[object, ...], Run] = {}
    kept: dict[tuple[object, ...], Run] = {}
    for run in sorted(runs, key=lambda run: not run.scores("test")):
        place = run.recipe_key, run.seed, run.fold
        first = originals.setdefault((*place, json.dumps(run.result)), run)
        if first is run:
            first = kept.setdefault((*place, run.source if apart else ""), run)
        if first is not run:
            notes.append(
                f"Left out: {run.folder} has the settings and seed of {first.folder}, which counts once."
            )
    return list(kept.values())


def _common_split(runs: Sequence[Run], asked: str | None, notes: list[str]) -> str:
    untested = [run.folder for run in runs if not run.scores("test")]
    split = asked or ("val" if untested else "test")
    if lacking := [run.folder for run in runs if not run.scores(split)]:
        remedy = "Leave those runs out" + (", or pass --split val" if split == "test" else "")
        reason = "" if asked else f"There is no test score for {some(untested)}. "
        raise UserError(f"{reason}There is no held-out {split} score for {some(lacking)}. {remedy}.")
    if not asked and 0 < len(untested) < len(runs):
        notes.append(f"All runs are compared on val, because there is no test score for {some(untested)}.")
    return split


def _grouped(runs: Sequence[Run], apart: bool, notes: list[str]) -> list[Row]:
    groups: dict[tuple[str, str], dict[int, list[Run]]] = {}
    for run in sorted(runs, key=lambda run: (run.seed, run.fold or 0)):
        groups.setdefault((run.source if apart else "", run.recipe_key), {}).setdefault(run.seed, []).append(
            run
        )
    folds = len({run.fold for run in runs})
    rows, partial = [], []
    for seeds in groups.values():
        partial += [each[0].folder for each in seeds.values() if len(each) < folds]
        if whole := [each for each in seeds.values() if len(each) == folds]:
            rows.append(Row(whole))
    if not rows:
        raise UserError(
            f"These runs were scored on different test sets, as no seed has all {folds} folds "
            f"({some(partial)}). Finish the missing folds, or compare the runs of one fold."
        )
    if partial:
        notes.append(f"Left out, with its other folds, as some folds are missing: {some(partial, 20)}.")
    if folds < (runs[0].folds or 1):
        notes.append(f"Only {folds} of the {runs[0].folds} folds are here.")
    return rows


def _tested_pairs(rows: list[Row], split: str, metric: str, notes: list[str]) -> list[Pair]:
    if len(rows) < 2:
        return []
    folded = len(rows[0].seeds[0]) > 1
    samples = [row.scores(split, metric) for row in rows] if folded else _by_image(rows, split, metric)
    usable = [(row, sample) for row, sample in zip(rows, samples, strict=True) if sample is not None]
    if untested := [row.name for row, sample in zip(rows, samples, strict=True) if sample is None]:
        notes.append(
            f"There is no paired test for {some(untested, 26)}. It needs folds, or each run's "
            f"predictions-{split}.parquet and accuracy, mean class accuracy or vote loss as the metric."
        )
    if len(usable) <= _MOST_ROWS_FOR_ALL_PAIRS:
        chosen = list(combinations(usable, 2))
    else:
        chosen = [(usable[0], other) for other in usable[1:]]
    differences = [paired_test(first, second, folded) for (_, first), (_, second) in chosen]
    # Every pair counts, since the leader was picked by these very scores.
    adjusted = holm([each.p_value for each in differences], math.comb(len(usable), 2))
    return [
        Pair(first, second, difference, p_value)
        for ((first, _), (second, _)), difference, p_value in zip(chosen, differences, adjusted, strict=True)
    ]


def _by_image(rows: list[Row], split: str, metric: str) -> list[np.ndarray | None]:
    """For each row, as (seed, image), numbers whose mean over the images is the metric."""
    if metric not in ("accuracy", "mean_class_accuracy", "vote_loss"):
        return [None] * len(rows)
    samples: list[np.ndarray | None] = []
    for row in rows:
        tables = [run.predictions(split) for run in row.runs]
        if row.scores(split, metric) is None or any(table is None for table in tables):
            samples.append(None)
        else:
            samples.append(np.stack([_image_scores(table, metric) for table in tables]))
    return samples


def _image_scores(predictions: pa.Table, metric: str) -> np.ndarray:
    if metric == "vote_loss":
        return predictions[metric].to_numpy()
    correct = np.array(pc.equal(predictions["label"], predictions["predicted"]), float)
    if metric == "accuracy":
        return correct
    _, labels, counts = np.unique(predictions["label"].to_pylist(), return_inverse=True, return_counts=True)
    return correct * len(labels) / (len(counts) * counts[labels])
