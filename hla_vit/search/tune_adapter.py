"""Ray Tune places the trials. What to run and when to stop it are decided by a `TrialQueue`."""

from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher

from hla_vit.search import worker
from hla_vit.search.resources import Allocation


class TrialQueue(Protocol):
    def start_next(self, trial_id: str) -> dict[str, Any] | None:
        """The arguments of `worker.run_trial`, or None if no trial is waiting."""

    def on_report(self, trial_id: str, report: dict[str, Any]) -> bool:
        """Whether the trial goes on."""

    def on_exit(self, trial_id: str, crashed: bool) -> None: ...

    def has_running_trials(self) -> bool: ...


class _QueueSearcher(Searcher):
    def __init__(self, queue: TrialQueue) -> None:
        super().__init__("score", "max")
        self.queue = queue

    def suggest(self, trial_id: str) -> Any:
        if arguments := self.queue.start_next(trial_id):
            return {"arguments": arguments}
        # Tune never asks again after FINISHED, and a running trial may yet be lost and need another turn.
        return None if self.queue.has_running_trials() else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.queue.on_exit(trial_id, crashed=error)

    def save_to_dir(self, *arguments: Any) -> None:
        """The journal is the only state."""


class _QueueScheduler(FIFOScheduler):
    def __init__(self, queue: TrialQueue) -> None:
        super().__init__()
        self.queue = queue

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self.CONTINUE if self.queue.on_report(trial.trial_id, result) else self.STOP


def _trainable(config: dict[str, Any], environment: dict[str, str]) -> None:
    with closing(worker.run_trial(**config["arguments"], environment=environment)) as reports:
        for report in reports:
            tune.report(report)


def run_trials(
    queue: TrialQueue,
    allocation: Allocation,
    environment: dict[str, str],
    storage: Path,
    time_budget_s: float | None,
) -> None:
    tune.run(
        # Tune writes each trial's config to disk. These parameters may hold secrets, and stay in memory.
        tune.with_parameters(_trainable, environment=environment),
        search_alg=ConcurrencyLimiter(_QueueSearcher(queue), allocation.concurrent_trials),
        scheduler=_QueueScheduler(queue),
        num_samples=-1,
        reuse_actors=True,  # An actor keeps only its fork server, which has never trained.
        resources_per_trial={"cpu": allocation.cpus, "gpu": allocation.gpus},
        time_budget_s=time_budget_s,
        storage_path=str(storage),
        trial_dirname_creator=lambda trial: trial.trial_id,
        raise_on_failed_trial=False,
        verbose=0,
    )
