"""Runs trials with Ray Tune. Ray places them; what to run and when to stop come from the journal."""

import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from hla_vit.config import Config, override, to_yaml
from hla_vit.cores import usable_cores
from hla_vit.errors import UserError, first_line
from hla_vit.files import write_text
from hla_vit.search import worker
from hla_vit.search.journal import ENDED, Journal, Trial

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds a node's address by probing the route to a public host. We always give it.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_kill_child_processes_on_worker_exit": "false",  # A trainer ends by itself, after saving.
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_TRAIN_ENABLE_V2_MIGRATION_WARNINGS": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_FUNCTION_THREAD_TIMEOUT_S": str(worker.SECONDS_TO_SAVE + 10),
}
_CPU_THREADS, _NODE_PATIENCE_S, _OBJECT_STORE_BYTES = 4, 180, 100 * 2**20


@dataclass(frozen=True)
class Resources:
    """Where trials run, and what each takes."""

    address: str | None = None
    gpus: float | None = None
    cpus: int | None = None
    ranks: int | None = None


@dataclass(frozen=True)
class Cluster:
    gpus: float
    cpus: int
    ranks: int
    at_once: int

    @property
    def settings(self) -> dict[str, Any]:
        """Threads decide a CPU run's last bits, so a trial's config records them."""
        return {} if self.gpus else {"train.threads": self.cpus // self.ranks}


def _fit(asked: Resources, nodes: list[dict[str, float]]) -> Cluster:
    most_cpus, most_gpus = (int(max(node.get(kind, 0) for node in nodes)) for kind in ("CPU", "GPU"))
    gpus = min(most_gpus, asked.ranks or 1) if asked.gpus is None else asked.gpus
    if not gpus >= 0 or (gpus > 1 and gpus % 1) or (gpus and asked.ranks not in (None, max(1, gpus))):
        raise UserError("--gpus-per-trial must be 0, a fraction, or a whole number, which is then its ranks.")
    ranks = int(max(1, gpus)) if gpus else asked.ranks or 1
    cpus = asked.cpus or max(ranks, min(most_cpus, 1 if gpus else _CPU_THREADS))
    at_once = sum(
        int(min(node.get("CPU", 0) / cpus, node.get("GPU", 0) / gpus if gpus else 1e9)) for node in nodes
    )
    if not at_once or cpus < ranks:
        raise UserError(
            f"A trial of {ranks} ranks asks for {gpus:g} GPUs and {cpus} CPUs, and the largest node has "
            f"{most_gpus} and {most_cpus}. Change --gpus-per-trial, --cpus-per-trial or --ranks-per-trial."
        )
    return Cluster(gpus, cpus, ranks, at_once)


def _own_address(address: str, deadline: float) -> str:
    """This host's side of the route to the cluster."""
    host, _, port = address.rpartition(":")
    while True:
        try:
            with socket.create_connection((host, int(port)), timeout=10) as connection:
                own, head = connection.getsockname()[0], connection.getpeername()[0]
            local = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
            return head if head in local else own
        except (OSError, ValueError) as error:
            if time.monotonic() >= deadline:
                raise UserError(
                    f"No Ray cluster answers at {address} ({error}). Give its head's HOST:PORT."
                ) from error
            time.sleep(1)


def _initialise(**options: Any) -> None:
    import ray

    on_term = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **options)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise UserError(f"Ray did not start: {first_line(error)} Check --address and its token.") from error
    signal.signal(signal.SIGTERM, on_term)  # Ray's own handler prints a stack dump.


def _join(address: str) -> None:
    import ray

    # The batch script starts its nodes and this at the same time.
    expected = int(os.environ.get("HLA_VIT_RAY_NODES", 0))
    deadline = time.monotonic() + _NODE_PATIENCE_S * bool(expected)
    _initialise(address=address, _node_ip_address=_own_address(address, deadline))
    while len(ray.nodes()) < expected and time.monotonic() < deadline:
        time.sleep(0.5)


def _private_home(folder: str) -> str:
    """With this file in their home, Ray's daemons skip their look-ups of cloud metadata."""
    Path(folder).mkdir(mode=0o700, exist_ok=True)
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    return folder


def serve_node(home: str, address: str, *arguments: str) -> None:
    """`ray start` on one node of an allocation, with no outside contact. For search.sbatch."""
    os.environ.update(_SETTINGS, HOME=_private_home(home))
    from ray.scripts import scripts

    # With its probe off, `ray start` refuses to join a cluster, as it cannot find its own address.
    with (
        patch.object(scripts.services, "get_node_ip_address", lambda *_: address),
        patch.object(scripts.ray_constants, "ENABLE_RAY_CLUSTER", True),
    ):
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        node = [f"--node-ip-address={address}", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
        scripts.start(["--block", *node, *ports, *arguments])


def _start_private(stack: ExitStack) -> None:
    """On loopback, behind a token, with no outside contact."""
    home = _private_home(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # Short, for its sockets' paths.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    earlier = set(psutil.Process().children(recursive=True))
    try:
        with patch.dict(os.environ, HOME=home):
            _initialise(
                address="local",
                include_dashboard=False,
                num_cpus=usable_cores(),
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=home,
            )
    finally:
        daemons = [str(process.pid) for process in set(psutil.Process().children(recursive=True)) - earlier]
        janitor = [sys.executable, "-m", "hla_vit.search.janitor", home, *daemons]
        stack.enter_context(subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True))


def _shut_down() -> None:
    """An idle actor of our own Ray would outlive the command by a moment."""
    import ray

    descendants = psutil.Process().children(recursive=True)
    ray.shutdown()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith("ray::"):
                process.kill()


@contextmanager
def connected(asked: Resources) -> Iterator[Cluster]:
    """Joins a cluster, or starts one that ends with this."""
    with patch.dict(os.environ, _SETTINGS), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        if asked.address:
            _join(asked.address)
        else:
            _start_private(stack)
        import ray  # Only now: it reads its settings when it is imported.

        stack.callback(_shut_down)
        yield _fit(asked, [node["Resources"] for node in ray.nodes() if node["Alive"]])


def _trainable(job: dict[str, Any]) -> None:
    from ray import tune

    with closing(worker.run_trial(**job["arguments"])) as reports:
        for report in reports:
            tune.report(report)


@dataclass
class Work:
    """A stream of trials, and the rules for them."""

    journal: Journal
    config: Config
    metric: str
    queue: Iterator[Trial]
    on_change: Callable[[Trial], None]
    keeps: Callable[[Trial], bool] = lambda trial: True
    seconds: float | None = None

    def begin(self, trial: Trial, cluster: Cluster) -> dict[str, Any]:
        folder = self.journal.run_folder(trial)
        file = self.journal.folder / ".ray" / f"{trial.name}.yaml"
        write_text(
            file, to_yaml(override(self.config, cluster.settings | trial.changes | {"out": str(folder)}))
        )
        self.update(trial, {"status": "running"})
        # Ray's daemons have a private home; a trial needs the user's, for its caches.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("HOME", "HF_", "HLA_VIT_CACHE"))
        }
        if not cluster.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        return {
            "folder": folder,
            "config": str(file),
            "ranks": cluster.ranks,
            "metric": self.metric,
            "known_step": trial.step,
            "environment": environment,
        }

    def update(self, trial: Trial, report: dict[str, Any]) -> None:
        folder = self.journal.run_folder(trial)
        if trial.status in ENDED or ("status" not in report and report["step"] <= trial.step):
            return
        if "status" in report:
            trial.status, trial.message = report["status"], report.get("message", "")
        else:
            trial.curve.append((report["step"], report["score"]))
            trial.seconds = report["seconds"]
            if not self.keeps(trial):
                trial.status = "stopped"
                (folder / worker.LOST_FILE).touch()
        self.journal.save()
        if trial.status in ("finished", "diverged"):
            shutil.rmtree(folder / "checkpoints", ignore_errors=True)
        self.on_change(trial)


def run(work: Work, cluster: Cluster) -> None:
    """Until the queue or the time is used up."""
    from ray import tune
    from ray.tune.schedulers import FIFOScheduler
    from ray.tune.search import ConcurrencyLimiter, Searcher

    running: dict[str, Trial] = {}
    start, seconds_before = time.monotonic(), work.journal.seconds

    class FromQueue(Searcher):
        def suggest(self, trial_id: str) -> Any:
            for trial in work.queue:
                if trial.status in ENDED:
                    continue
                running[trial_id] = trial
                try:
                    return {"arguments": work.begin(trial, cluster)}
                except UserError as error:  # Settings that are fine alone may clash.
                    work.update(trial, {"status": "failed", "message": str(error)})
            return Searcher.FINISHED

        def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
            if error:
                work.update(running[trial_id], {"status": "failed", "message": "its Ray worker or node died"})

        def save_to_dir(self, *arguments: Any) -> None:
            """The journal is the only state."""

    class FromJournal(FIFOScheduler):
        def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
            work.journal.seconds = seconds_before + time.monotonic() - start
            work.update(ours := running[trial.trial_id], result)
            return self.CONTINUE if ours.status == "running" else self.STOP

    storage = work.journal.folder / ".ray"
    try:
        tune.run(
            _trainable,
            search_alg=ConcurrencyLimiter(FromQueue("score", "max"), cluster.at_once),
            scheduler=FromJournal(),
            num_samples=-1,
            reuse_actors=True,  # An actor only watches a trainer, so it carries nothing over.
            resources_per_trial={"cpu": cluster.cpus, "gpu": cluster.gpus},
            time_budget_s=work.seconds,
            storage_path=str(storage),
            trial_dirname_creator=lambda trial: trial.trial_id,
            raise_on_failed_trial=False,
            verbose=0,
        )
    finally:
        interrupted = [trial for trial in running.values() if trial.status == "running"]
        _save_and_stop([work.journal.run_folder(trial) for trial in interrupted])
        for trial in interrupted:
            trial.status = "waiting"
        work.journal.seconds = seconds_before + time.monotonic() - start
        work.journal.save()
        shutil.rmtree(storage, ignore_errors=True)


def _save_and_stop(folders: list[Path]) -> None:
    """Asks through files, which reach every node, and waits for the checkpoints."""
    deadline = time.monotonic() + worker.SECONDS_TO_SAVE
    for folder in filter(Path.is_dir, folders):
        (folder / "stop").touch()
    for outcome in (folder / "outcome" for folder in folders):
        while outcome.exists() and outcome.read_text() == "running" and time.monotonic() < deadline:
            time.sleep(0.1)


if __name__ == "__main__":
    serve_node(*sys.argv[1:])
