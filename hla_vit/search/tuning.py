"""A hyperparameter search on val: suggest, stop early, rerun the leaders, and write down the best."""

import math
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from hla_vit.config import Config, flatten, override
from hla_vit.errors import UserError
from hla_vit.files import read_json, replacing
from hla_vit.search import conclusions, driver, sampler, spaces
from hla_vit.search.asha import VALIDATIONS, Asha
from hla_vit.search.cluster import connected
from hla_vit.search.display import Findings, live_trials, write_search_report
from hla_vit.search.journal import Journal, Trial, opened_journal, stored_identity
from hla_vit.search.resources import Resources
from hla_vit.search.status import Status
from hla_vit.search.study import Study
from hla_vit.training.run_folder import write_config

DEFAULT_TRIALS = 16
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
    typed: Collection[str] = ()
    """The settings on the command line, which the default space leaves alone."""


def _described(space: spaces.Space) -> dict[str, str]:
    return {name: repr(values) for name, values in space.items()}


def _space_of(config: Config, options: SearchOptions) -> spaces.Space:
    if options.space:
        return spaces.read_space(options.space, config)
    whole = spaces.default_space(config)
    if stored_identity(config.run_folder).get("the space") == _described(whole):
        return whole  # A search keeps the space that it began with.
    fixed = {*options.typed, "model.depth"} if config.model.init else options.typed
    return spaces.default_space(config, fixed)


class Search:
    def __init__(self, config: Config, options: SearchOptions) -> None:
        for name in ("eval.test", "eval.best_on_test"):
            if name in options.typed and flatten(config)[name]:
                raise UserError(f"A search never reads test, so drop --{name}. Training best.yaml scores it.")
        self.options = options
        self.limit = options.trials or (math.inf if options.minutes else DEFAULT_TRIALS)
        self.study = Study(override(config, {"eval.test": False, "eval.best_on_test": False}))
        self.space = _space_of(config, options)
        values = {name: spaces.outer_values(distribution) for name, distribution in self.space.items()}
        if options.space:
            self.study.check_can_vary(
                ({name: value} for name in values for value in values[name]), "Remove it from the space."
            )
        self.asha = Asha(max(values.get("train.warmup", [config.train.warmup])))

    def run(self, resources: Resources) -> Findings:
        options, study = self.options, self.study
        identity = study.identity("search") | {
            "the space": _described(self.space),
            "early stopping": options.early_stopping,
        }
        with opened_journal(study.config.run_folder, identity) as self.journal:
            seconds_left = None if options.minutes is None else 60 * options.minutes - self.journal.seconds
            has_time = seconds_left is None or seconds_left > 0
            unfinished = any(not trial.status.has_ended for trial in self._searched())
            if has_time and (unfinished or self._has_room()):
                self._run_trials(resources, search_seconds=seconds_left, searching=True)
            elif any(not trial.status.has_ended for trial in self._reruns()):
                self._run_trials(resources, search_seconds=None, searching=False)
            return self._conclude()

    def _run_trials(self, resources: Resources, search_seconds: float | None, searching: bool) -> None:
        with connected(resources) as allocation, live_trials(self.journal, list(self.space)) as show:

            def on_change(trial: Trial) -> None:
                show(trial)
                self._remove_unneeded_models(trial)

            shared = self.journal, self.study.config, f"val_{self.study.metric}"
            if searching:
                work = driver.Work(
                    *shared,
                    self._queue(),
                    on_change,
                    self._keeps,
                    search_seconds,
                    self.options.trials or DEFAULT_TRIALS,
                )
                driver.run(work, allocation)
            if reruns := self._reruns():
                driver.run(driver.Work(*shared, iter(reruns), on_change), allocation)

    def _remove_unneeded_models(self, changed: Trial) -> None:
        unneeded = self._ranked()[LEADERS:]
        if changed.reruns and changed.status.has_ended:
            unneeded.append(changed)
        for trial in unneeded:
            shutil.rmtree(self.journal.run_folder(trial) / "model", ignore_errors=True)

    def _searched(self) -> list[Trial]:
        return [trial for trial in self.journal.trials.values() if not trial.reruns]

    def _has_room(self) -> bool:
        """Whether another trial may be added."""
        trials = self._searched()
        return len(trials) < self.limit and not sampler.is_exhausted(self.space, trials)

    def _ranked(self) -> list[Trial]:
        finished = [trial for trial in self._searched() if trial.status is Status.FINISHED]
        return sorted(finished, key=lambda trial: -trial.score)

    def _keeps(self, trial: Trial) -> bool:
        # A trial that went on to diverge or fail must not hold a place in a rung.
        rivals = [rival for rival in self._searched() if rival.status not in (Status.DIVERGED, Status.FAILED)]
        return not self.options.early_stopping or self.asha.keeps(trial, rivals)

    def _add(self, trial: Trial) -> Trial:
        trial.changes.setdefault(
            "eval.every", self.study.config.eval.every or math.ceil(trial.total_steps / VALIDATIONS)
        )
        return self.journal.add(trial)

    def _queue(self) -> Iterator[Trial]:
        yield from self._searched()
        while self._has_room():
            known = self._searched()
            changes = sampler.suggest(self.space, known, self.study.config.seed)
            yield self._add(self.study.trial(f"trial-{len(known):03d}", changes))

    def _reruns(self) -> list[Trial]:
        """On seeds that no trial has seen, because the best of many noisy scores is too high on average."""
        leaders: dict[str, dict[str, Any]] = {trial.name: trial.changes for trial in self._ranked()[:LEADERS]}
        if leaders:
            leaders[DEFAULT] = {}
        used = {trial.changes.get("seed") for trial in self._searched()}
        following = (number % 2**32 for number in count(self.study.config.seed + 1))
        seeds = list(islice((seed for seed in following if seed not in used), self.options.confirm))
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
            if trial.status is Status.FINISHED:
                reruns.setdefault(trial.reruns or "", []).append(trial.score)
        confirmed = [trial for trial in ranked if len(reruns.get(trial.name, ())) == self.options.confirm > 0]
        best = max(confirmed, key=lambda trial: sum(reruns[trial.name]), default=ranked[0])
        folder = journal.run_folder(best)
        ranks = read_json(folder / "result.json")["world_size"]
        unit = "rank" if ranks == 1 else "ranks"
        as_run = flatten(yaml.safe_load((folder / "config.yaml").read_bytes()))
        write_config(
            journal.folder / "best.yaml",
            override(study.config, as_run | {"out": None, "eval.test": True}),
            f"# {best.name}: val {study.metric} {best.score:.4f} on {ranks} {unit}.\n",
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
            sampler.is_exhausted(self.space, self._searched()),
        )
        write_search_report(findings)
        return findings


def _write_table(journal: Journal, defaults: dict[str, object], names: list[str]) -> None:
    rows = [
        {"trial": trial.name, "status": trial.status.value, "score": trial.score if trial.curve else None}
        | {name: trial.changes.get(name, defaults.get(name)) for name in (*names, "seed")}
        | {"steps": trial.step, "total_steps": trial.total_steps, "seconds": trial.seconds}
        | {"reruns": trial.reruns, "message": trial.message}
        | {"curve": [{"step": step, "score": score} for step, score in trial.curve]}
        for trial in journal.trials.values()
    ]
    for name in names:  # `auto` beside `true` has no one Arrow type.
        types = {type(row[name]) for row in rows} - {type(None)}
        if len(types) > 1 or types & {list, dict}:
            rows = [row | {name: str(row[name])} for row in rows]
    with replacing(journal.folder / "trials.parquet") as partial:
        pq.write_table(pa.Table.from_pylist(rows), partial)
