"""Runs a stream of trials on a connected cluster, and records in the journal what becomes of each."""

import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from hla_vit import plugins
from hla_vit.config import Config, override, to_yaml
from hla_vit.errors import UserError
from hla_vit.files import write_text
from hla_vit.search import worker
from hla_vit.search.cluster import serve_node
from hla_vit.search.journal import Journal, Trial
from hla_vit.search.resources import Allocation
from hla_vit.search.status import Status
from hla_vit.speed.compiling import RUNS_VARIABLE
from hla_vit.text import without_secrets
from hla_vit.training.run_folder import shared_form

MAX_RESTARTS = 2
# Ray's daemons have a private home, or were started by someone else. A trial needs the user's settings.
_INHERITED = ("HOME", "HF_", "HLA_VIT_", "WANDB_", "MLFLOW_")


@dataclass
class Work:
    """A stream of trials, and the rules for them."""

    journal: Journal
    config: Config
    metric: str
    trials: Iterator[Trial]
    on_change: Callable[[Trial], None]
    keeps: Callable[[Trial], bool] = lambda trial: True
    """Asked after each validation; False stops the trial early."""
    seconds: float | None = None
    expected_trials: int = 1


def run(work: Work, allocation: Allocation) -> None:
    """Until the trials or the time are used up."""
    from hla_vit.search.tune_adapter import run_trials  # It imports Ray, which `connected` has set up.

    with work.journal.scratch() as scratch:
        queue = JournalQueue(work, allocation, scratch)
        try:
            run_trials(queue, allocation, _trial_environment(work, allocation), scratch, work.seconds)
        finally:
            queue.interrupt()
    if queue.refusal:
        raise UserError(queue.refusal)


def _trial_environment(work: Work, allocation: Allocation) -> dict[str, str]:
    from hla_vit.data.remote import URL_VARIABLE, with_secrets

    config = work.config
    environment = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
    urls = [with_secrets(location) for location in config.locations if "://" in location]
    if signed := [url for url in urls if url != without_secrets(url)]:
        if len(signed) > 1:
            raise UserError("Trials can be given only one URL with a key. Copy the other packs to a folder.")
        environment[URL_VARIABLE] = signed[0]
    if allocation.gpus:  # On a CPU, a trial must decide as `train` would, for best.yaml to repeat it exactly.
        environment[RUNS_VARIABLE] = str(-(-work.expected_trials // allocation.concurrent_trials))
    else:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


class JournalQueue:
    """Hands out trials, and turns their reports into changes of status."""

    def __init__(self, work: Work, allocation: Allocation, scratch: Path) -> None:
        self.work, self.journal, self.allocation, self.scratch = work, work.journal, allocation, scratch
        self.running: dict[str, Trial] = {}
        self.restarts: Counter[str] = Counter()
        self.refusal = ""
        """Why no more trials are started: a node with unusable GPUs would fail all of them in turn."""
        self.started_at = time.monotonic() - self.journal.seconds

    def start_next(self, trial_id: str) -> dict[str, Any] | None:
        if self.refusal:
            return None
        lost = [self.journal.trials[name] for name in self.restarts]
        for trial in chain(lost, self.work.trials):
            if trial.status is not Status.WAITING or any(trial is busy for busy in self.running.values()):
                continue
            try:
                config = self._config_of(trial)
            except UserError as error:  # Settings that are fine alone may clash.
                trial.settings_at_fault = True
                self._set_status(trial, Status.FAILED, str(error))
                continue
            write_text(config_file := self.scratch / f"{trial_id}.yaml", to_yaml(config))
            self.running[trial_id] = trial
            self._set_status(trial, Status.RUNNING)
            return {
                "folder": self.journal.run_folder(trial),
                "arguments": [f"--config={config_file}", *plugins.as_flags()],
                "ranks": self.allocation.ranks,
                "metric": self.work.metric,
                "known_step": trial.step,
            }
        return None

    def _config_of(self, trial: Trial) -> Config:
        shared = self.work.config
        changes: dict[str, Any] = {"out": str(self.journal.run_folder(trial))}
        if not self.allocation.gpus and not shared.train.threads:
            # Threads decide a CPU run's last bits, so the trial's config records them.
            changes["train.threads"] = self.allocation.cpus // self.allocation.ranks
        return shared_form(override(shared, changes | trial.changes))

    def on_report(self, trial_id: str, report: dict[str, Any]) -> bool:
        trial = self.running.get(trial_id)
        if trial is None or trial.status is not Status.RUNNING:
            return False
        if "status" in report:
            trial.settings_at_fault = report["outcome"] == "out-of-memory"
            if report["outcome"] == "unusable-gpu":
                self.refusal = report["message"]
            self._set_status(trial, Status(report["status"]), report["message"])
        elif report["step"] > trial.step:
            trial.curve.append((report["step"], report["score"]))
            trial.seconds = report["seconds"]
            if self.work.keeps(trial):
                self._set_status(trial, Status.RUNNING)
            else:
                (self.journal.run_folder(trial) / worker.STOPPED_EARLY_FILE).touch()
                self._set_status(trial, Status.STOPPED)
        return trial.status is Status.RUNNING

    def on_exit(self, trial_id: str, crashed: bool) -> None:
        trial = self.running.get(trial_id)
        if trial is None or (trial.status is Status.RUNNING and not crashed):
            return  # The time is up, and `interrupt` saves it.
        del self.running[trial_id]
        if trial.status.has_ended:
            return
        cause = "its Ray worker or node died" if crashed else "it was interrupted"
        self.restarts[trial.name] += 1
        if self.restarts[trial.name] <= MAX_RESTARTS:
            self._set_status(trial, Status.WAITING, f"{cause}; it continues from its last checkpoint")
        else:
            self._set_status(trial, Status.FAILED, f"{cause}, after {MAX_RESTARTS} restarts")

    def has_running_trials(self) -> bool:
        return bool(self.running)

    def interrupt(self) -> None:
        """Has the running trials save, so that the same command continues them."""
        interrupted = [trial for trial in self.running.values() if trial.status is Status.RUNNING]
        for trial in interrupted:
            trial.status = Status.WAITING
        self._save()
        worker.save_and_stop([self.journal.run_folder(trial) for trial in interrupted])

    def _set_status(self, trial: Trial, status: Status, message: str = "") -> None:
        trial.status, trial.message = status, without_secrets(message)
        if status in (Status.FINISHED, Status.DIVERGED):
            shutil.rmtree(self.journal.run_folder(trial) / "checkpoints", ignore_errors=True)
        self._save()
        self.work.on_change(trial)

    def _save(self) -> None:
        self.journal.seconds = time.monotonic() - self.started_at
        self.journal.save()


if __name__ == "__main__":  # Users' copies of search.sbatch start Ray's nodes through this module.
    try:
        serve_node(*sys.argv[1:])
    except UserError as failure:
        sys.exit(f"error: {failure}")
