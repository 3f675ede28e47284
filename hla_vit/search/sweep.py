"""Runs each combination of settings, seed and fold once."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from hla_vit.comparison.rows import Comparison, compare
from hla_vit.comparison.runs import find_runs
from hla_vit.comparison.tables import shown, write_comparison
from hla_vit.config import flatten, override
from hla_vit.errors import UserError, some
from hla_vit.search import driver
from hla_vit.search.cluster import connected
from hla_vit.search.display import live_trials
from hla_vit.search.folder import check_writable
from hla_vit.search.grid import Changes, check_size
from hla_vit.search.journal import Journal, Trial, opened_journal
from hla_vit.search.resources import Resources
from hla_vit.search.status import Status
from hla_vit.search.study import Study

_LONGEST_NAME = 100


def _name_of(changes: Changes) -> str:
    """A folder's name. Where it cannot spell the values out, a hash keeps it distinct."""
    parts = [f"{name.partition('.')[2]}={shown(value)}" for name, value in changes.items()]
    spelled = "-".join(parts) or "default"
    name = re.sub(r"[^a-z0-9=._+-]+", "_", spelled.lower())[:_LONGEST_NAME]
    if name != spelled:
        name += "-" + hashlib.sha256(json.dumps(changes).encode()).hexdigest()[:8]
    return name


class Sweep:
    def __init__(
        self, study: Study, command: str, combinations: Sequence[Changes], seeds: int, every_fold: bool = True
    ) -> None:
        self.study, self.identity, self.shared = study, study.identity(command), flatten(study.config)
        folds = study.config.train.folds if every_fold else None
        check_size(len(combinations) * seeds * (folds or 1))
        self.combinations = combinations
        self.seeds = [(study.config.seed + offset) % 2**32 for offset in range(seeds)]
        self.folds: Sequence[int | None] = range(folds) if folds else [None]
        if command == "reproduce":
            remedy = "Drop it, or choose other experiments with --only."
        else:
            remedy = "Remove it from the grid."
        study.check_can_vary(combinations, remedy)
        self.trials = {trial.name: trial for changes in combinations for trial in self.trials_of(changes)}

    def trials_of(self, combination: Changes) -> list[Trial]:
        """Named by what they change, so that grids which share a combination share its runs."""
        changes = {
            name: value
            for name, value in sorted(combination.items())
            if name != "seed" and (name not in self.shared or value != self.shared[name])
        }
        stem, trials = _name_of(changes), []
        for seed, fold in product([combination["seed"]] if "seed" in combination else self.seeds, self.folds):
            name, own = stem, changes | {"seed": seed}
            if fold is not None:
                name, own = f"{stem}-fold{fold}", own | {"train.fold": fold}
            trials.append(self.study.trial(f"{name}-seed{seed}", own))
        return trials

    def outline(self) -> list[str]:
        values: dict[str, dict[str, None]] = {}
        for changes in self.combinations:
            for name, value in changes.items():
                values.setdefault(name, {})[shown(value)] = None
        lines = [f"{name}: {' | '.join(each)}" for name, each in values.items()]
        if "seed" not in values:
            lines.append(f"seeds: {some(self.seeds, 10)}")
        if len(self.folds) > 1:
            index = self.study.pack.index()
            has_groups = "group" in index.column_names and index["group"].null_count < len(index)
            rule = "by the pack's groups (people, where it knows them)" if has_groups else "by image"
            lines.append(f"folds: {len(self.folds)}, {rule}")
        return lines

    def cost(self) -> str:
        """Also refuses a folder that holds other work, and any combination that cannot start."""
        study, folder = self.study, self.study.config.run_folder
        check_writable(folder)
        earlier = Journal(folder, self.identity).trials
        waiting = [t for name, t in self.trials.items() if not earlier.get(name, t).status.has_ended]
        steps = images = flop = parameters = 0.0
        for trial in waiting:
            config = override(study.config, trial.changes)
            run_steps = study.steps_of(trial.changes)
            image_flop, size = study.network_cost(config)
            steps, parameters = steps + run_steps, parameters + size
            images += run_steps * config.train.batch_size
            flop += run_steps * config.train.batch_size * image_flop * config.train.passes_per_image
        runs = f"{len(self.trials)} distinct runs" if len(self.trials) > 1 else "1 run"
        text = f"{runs} of '{study.config.preset}'"
        if not waiting:
            return f"{text}, with none left to do."
        if len(waiting) < len(self.trials):
            text += f", with {len(waiting)} left to do"
        compute = f"{flop / 1e15:,.2f} PFLOP" if flop > 1e14 else f"{flop / 1e12:,.2f} TFLOP"
        hours = images / 1000 / 3600
        time = f"{hours:,.1f} device-hours" if hours > 1 else f"{60 * hours:.1f} device-minutes"
        return (
            f"{text}: {steps:,.0f} steps, {images:,.0f} images, about {compute} and "
            f"{4 * parameters / 1e6:,.0f} MB of models. At 1,000 images/s that is {time}."
        )

    @contextmanager
    def finished(self, resources: Resources) -> Iterator[Journal]:
        """Runs what is left to do, and yields the journal while the folder is still locked."""
        study = self.study
        with opened_journal(study.config.run_folder, self.identity) as journal:
            trials = [journal.add(trial) for trial in self.trials.values()]
            if any(not trial.status.has_ended for trial in trials):
                with connected(resources) as allocation, live_trials(journal, []) as show:
                    metric = f"val_{study.metric}"
                    work = driver.Work(
                        journal, study.config, metric, iter(trials), show, expected_trials=len(trials)
                    )
                    driver.run(work, allocation)
            trials = list(journal.trials.values())
            if not any(trial.status is Status.FINISHED for trial in trials):
                raise UserError(
                    f"No run finished; their logs are in {journal.folder / 'trials'}. "
                    f"{trials[0].name} {trials[0].status}: {trials[0].message}"
                )
            yield journal

    def conclude(self, journal: Journal) -> Comparison:
        runs, notes = find_runs([journal.folder])
        comparison = compare(runs)
        comparison.notes.extend(notes)
        write_comparison(journal.folder, comparison, subject="sweep")
        return comparison

    def check_none_failed(self, journal: Journal) -> None:
        if failed := [t for name in self.trials if (t := journal.trials[name]).status is Status.FAILED]:
            raise UserError(
                f"{len(failed)} of {len(self.trials)} runs failed, and the same command tries them again. "
                f"{failed[0].name}: {failed[0].message}"
            )
