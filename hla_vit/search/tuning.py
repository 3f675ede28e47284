"""A hyperparameter search on val: suggest, stop early, rerun the leaders, and write down the best."""

import dataclasses
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from hla_vit.config import Config, flatten, override
from hla_vit.errors import UserError
from hla_vit.files import read_json, replacing
from hla_vit.search import conclusions, driver, spaces
from hla_vit.search.asha import VALIDATIONS, Asha
from hla_vit.search.display import Findings, live_trials, write_search_report
from hla_vit.search.journal import ENDED, Journal, Trial, opened_journal
from hla_vit.search.study import Study
from hla_vit.training.run_folder import write_config

LEADERS = 3
DEFAULT = "the default"


@dataclass(frozen=True)
class SearchOptions:
    trials: int | None = None
    minutes: float | None = None
    space: Path | None = None
    early_stopping: bool = True
    confirm: int = 0
    """Fresh seeds on which to rerun the leaders and the default."""


class Search:
    def __init__(self, config: Config, options: SearchOptions) -> None:
        self.options = options
        self.limit = options.trials or (math.inf if options.minutes else 16)
        self.space = (
            spaces.read_space(options.space, config) if options.space else spaces.default_space(config)
        )
        self.study = Study(override(config, {"eval.test": False, "eval.best_on_test": False}))
        warmups = self.space.get("train.warmup")
        longest = max(getattr(warmups, "choices", [getattr(warmups, "high", config.train.warmup)]))
        self.asha = Asha(longest)

    def run(self, resources: driver.Resources) -> Findings:
        options, study = self.options, self.study
        identity = study.identity("search") | {
            "the space": {name: repr(values) for name, values in self.space.items()},
            "early stopping": options.early_stopping,
        }
        with opened_journal(study.config.run_folder, identity) as self.journal:
            left = options.minutes and 60 * options.minutes - self.journal.seconds
            searching = (left is None or left > 0) and self._has_work()
            if searching or any(trial.status not in ENDED for trial in self._reruns()):
                with (
                    driver.connected(resources) as cluster,
                    live_trials(self.journal, list(self.space)) as show,
                ):

                    def on_change(trial: Trial) -> None:
                        show(trial)
                        for loser in self._ranked()[LEADERS:] + (
                            [trial] if trial.reruns and trial.status in ENDED else []
                        ):
                            shutil.rmtree(self.journal.run_folder(loser) / "model", ignore_errors=True)

                    work = driver.Work(
                        self.journal, study.config, f"val_{study.metric}", self._queue(), on_change
                    )
                    if searching:
                        driver.run(dataclasses.replace(work, keeps=self._keeps, seconds=left), cluster)
                    if reruns := self._reruns():
                        driver.run(dataclasses.replace(work, queue=iter(reruns)), cluster)
            return self._conclude()

    def _searched(self) -> list[Trial]:
        return [trial for trial in self.journal.trials.values() if not trial.reruns]

    def _has_work(self) -> bool:
        return len(self._searched()) < self.limit or any(
            trial.status not in ENDED for trial in self._searched()
        )

    def _ranked(self) -> list[Trial]:
        return sorted(
            (trial for trial in self._searched() if trial.status == "finished"), key=lambda t: -t.score
        )

    def _keeps(self, trial: Trial) -> bool:
        # A trial that went on to diverge or fail must not hold a place in a rung.
        rivals = [rival for rival in self._searched() if rival.status not in ("diverged", "failed")]
        return not self.options.early_stopping or self.asha.keeps(trial, rivals)

    def _add(self, trial: Trial) -> Trial:
        trial.changes.setdefault(
            "eval.every", self.study.config.eval.every or math.ceil(trial.total_steps / VALIDATIONS)
        )
        return self.journal.add(trial)

    def _queue(self) -> Iterator[Trial]:
        yield from self._searched()
        while len(known := self._searched()) < self.limit:
            changes = spaces.suggest(self.space, known, self.study.config.seed)
            yield self._add(self.study.trial(f"trial-{len(known):03d}", changes))

    def _reruns(self) -> list[Trial]:
        """Seeds that no trial has seen, because a winner's own score holds its luck."""
        leaders: dict[str, dict[str, Any]] = {trial.name: trial.changes for trial in self._ranked()[:LEADERS]}
        if leaders:
            leaders[DEFAULT] = {}
        seeds = [(self.study.config.seed + offset + 1) % 2**32 for offset in range(self.options.confirm)]
        return [
            self._add(
                self.study.trial(f"{name.removeprefix('the ')}-seed{seed}", changes | {"seed": seed}, name)
            )
            for name, changes in leaders.items()
            for seed in seeds
        ]

    def _conclude(self) -> Findings:
        journal, study = self.journal, self.study
        _write_table(journal, flatten(study.config), list(self.space))
        if not (ranked := self._ranked()):
            faults = [f"{trial.name}: {trial.message}" for trial in self._searched() if trial.message]
            remedy = faults[0] if faults else "Run the same command with more --minutes to continue."
            raise UserError(f"No trial finished; their logs are in {journal.folder / 'trials'}. {remedy}")
        reruns: dict[str, list[float]] = {}
        for trial in self._reruns():
            if trial.status == "finished":
                reruns.setdefault(trial.reruns or "", []).append(trial.score)
        confirmed = [trial for trial in ranked if len(reruns.get(trial.name, ())) == self.options.confirm > 0]
        best = max(confirmed, key=lambda trial: sum(reruns[trial.name]), default=ranked[0])
        folder = journal.run_folder(best)
        ranks = read_json(folder / "result.json")["world_size"]
        as_run = flatten(yaml.safe_load((folder / "config.yaml").read_bytes()))
        write_config(
            journal.folder / "best.yaml",
            override(study.config, as_run | {"out": None, "eval.test": True}),
            f"# {best.name}: val {study.metric} {best.score:.4f} on {ranks} rank{'s' * (ranks > 1)}.\n",
        )
        findings = Findings(
            journal.folder,
            study.metric,
            self._searched(),
            best,
            {name: bool(getattr(values, "log", False)) for name, values in self.space.items()},
            self.asha.rungs if self.options.early_stopping else [],
            reruns,
            conclusions.fusion_sweep(folder, study.metric),
            study.pack.count("val"),
        )
        write_search_report(findings)
        return findings


def _write_table(journal: Journal, defaults: dict[str, object], names: list[str]) -> None:
    rows = [
        {"trial": trial.name, "status": trial.status, "score": trial.score if trial.curve else None}
        | {name: trial.changes.get(name, defaults[name]) for name in (*names, "seed")}
        | {"steps": trial.step, "total_steps": trial.total_steps, "seconds": trial.seconds}
        | {"reruns": trial.reruns, "message": trial.message}
        | {"curve": [{"step": step, "score": score} for step, score in trial.curve]}
        for trial in journal.trials.values()
    ]
    for name in names:  # `auto` beside `true` has no one Arrow type.
        if len({type(row[name]) for row in rows} - {type(None)}) > 1:
            rows = [row | {name: str(row[name])} for row in rows]
    with replacing(journal.folder / "trials.parquet") as partial:
        pq.write_table(pa.Table.from_pylist(rows), partial)
