"""Finds finished runs, and reads what a comparison needs from their files."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hla_vit.config import Config, flatten, recipe
from hla_vit.config.dotted import as_stored
from hla_vit.errors import UserError, first_line
from hla_vit.files import read_json
from hla_vit.yaml_files import read_yaml

JOURNAL_FILE = "journal.json"
_COLUMNS = ["key", "source", "label", "predicted"]
_DEFAULTS = flatten(Config())
_OPERATIONAL = _DEFAULTS.keys() - recipe(Config()).keys()
# These tell the repeats of one recipe apart, or only add scores.
_NOT_OF_THE_RECIPE = ("seed", "train.fold", "eval.test", "eval.best_on_test", "eval.metrics")


@dataclass
class Run:
    folder: Path
    source: str
    """The argument through which it was found."""
    result: dict[str, Any]
    stored: dict[str, Any]
    """Its config by dotted names, with today's defaults for settings that it is older than."""
    swept: Collection[str] = ()
    """Settings that a sweep varies. They make a row even if they only change the speed."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.stored.items()
            if (name not in _OPERATIONAL or name in self.swept) and name not in _NOT_OF_THE_RECIPE
        }

    @cached_property
    def recipe_key(self) -> str:
        return json.dumps(self.settings, sort_keys=True, default=str)

    @property
    def seed(self) -> int:
        return int(self.stored["seed"])

    @property
    def fold(self) -> int | None:
        return (self.result["data"].get("fold") or [None])[0]

    @property
    def folds(self) -> int | None:
        return (self.result["data"].get("fold") or [None, None])[1]

    def scores(self, split: str) -> dict[str, float]:
        """By the metric's name. A split that the run learned from has none."""
        if split == "val" and self.stored["train.include_val"]:
            return {}
        scored = self.result.get(split) or {}
        found = {
            name: scored.get(name) for name in ("accuracy", "mean_class_accuracy", "macro_f1", "vote_loss")
        }
        found |= scored.get("metrics") or {}
        if affect := scored.get("affect"):
            found["ccc"] = affect.get("ccc")
            for axis in ("valence", "arousal"):
                found |= {f"{axis}_{name}": (affect.get(axis) or {}).get(name) for name in ("ccc", "rmse")}
        return {name: score for name, score in found.items() if score is not None}

    def predictions(self, split: str) -> pa.Table | None:
        """Each labelled image with its prediction and loss, in the same order for every run."""
        path = self.folder / f"predictions-{split}.parquet"
        if "accuracy" not in self.scores(split) or not path.is_file():
            return None
        try:
            losses = ["vote_loss"] if "vote_loss" in self.scores(split) else []
            table = pq.ParquetFile(path).read(_COLUMNS + losses)
            columns = {name: table[name].cast(pa.string()) for name in _COLUMNS}
            table = pa.table(columns | {name: table[name] for name in losses})
            table = table.filter(table["label"].is_valid())
            return table.sort_by([("key", "ascending"), ("source", "ascending")])
        except (pa.ArrowException, OSError, KeyError) as error:
            raise UserError(
                f"{path} is damaged ({first_line(error)}). Restore it from a copy, or leave that run out."
            ) from error


def read_run(folder: Path, source: str) -> Run:
    result = read_json(folder / "result.json")
    try:
        stored = as_stored(flatten(read_yaml(folder / "config.yaml")))
        is_ours = "seed" in stored and "hla-vit" in result["versions"] and "fingerprint" in result["data"]
    except (OSError, AttributeError, KeyError, TypeError):
        is_ours = False
    if not is_ours:
        raise UserError(
            f"{folder} lacks an hla-vit run's result.json or config.yaml. Restore it, or leave it out."
        )
    return Run(folder, source, result, _DEFAULTS | stored)


def find_runs(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The finished runs, and notes on those that are left out."""
    runs, unfinished = [], []
    swept: set[str] = set()
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder. Give the folder of a run, a sweep or a search.")
        found = list(_run_folders(path, swept))
        if not found:
            raise UserError(f"{path} holds no run, sweep or search. Give the folder that was its --out.")
        if all(state != "finished" for _, state in found):
            raise UserError(f"{path} has no finished run. Repeat its command to finish it, or leave it out.")
        runs += [read_run(folder, str(path)) for folder, state in found if state == "finished"]
        unfinished += [(folder, state) for folder, state in found if state != "finished"]
    for run in runs:
        run.swept = swept
    notes = []
    for state in dict.fromkeys(state for _, state in unfinished):
        names = [folder.name for folder, other in unfinished if other == state]
        notes.append(f"Left out ({state}): {', '.join(names)}.")
    return runs, notes


def _run_folders(path: Path, swept: set[str], may_descend: bool = True) -> Iterator[tuple[Path, str]]:
    """Each run in `path`, and what became of it. Adds to `swept` the settings that a journal varies."""
    if (path / "result.json").exists():
        yield path, "finished"
    elif (path / JOURNAL_FILE).exists():
        try:
            trials = read_json(path / JOURNAL_FILE)["trials"]
            statuses = {trial["name"]: trial["status"] for trial in trials}
            swept.update(name for trial in trials for name in trial["changes"])
        except (KeyError, TypeError) as error:
            raise UserError(f"{path / JOURNAL_FILE} is damaged. Restore it from a copy.") from error
        words = {"stopped": "stopped early", "diverged": "diverged", "failed": "failed"}
        for name, status in statuses.items():
            folder = path / "trials" / name
            if status != "stopped" and (folder / "result.json").exists():
                yield folder, "finished"
            else:
                yield folder, words.get(status, "not finished")
    elif (path / "data.json").exists() and (path / "config.yaml").exists():
        yield path, "not finished"
    elif may_descend:
        for child in sorted(path.iterdir()):
            if child.is_dir():
                yield from _run_folders(child, swept, may_descend=False)
