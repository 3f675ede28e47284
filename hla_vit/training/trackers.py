"""Weights & Biases and MLflow, through Accelerate. A resumed run continues its record."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hla_vit.errors import UserError, first_line
from hla_vit.files import read_json, write_json

PROJECT = "hla-vit"


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise UserError(
                f"train.trackers needs {name}. Run `pip install {name}`, or remove it from the list."
            )


class Trackers:
    """All calls must come from one thread, to which MLflow ties its run."""

    def __init__(self, ids_file: Path) -> None:
        self.ids_file = ids_file
        self._started: dict[str, Any] = {}

    def start(self, names: Sequence[str], settings: Mapping[str, Any]) -> None:
        ids = read_json(self.ids_file)["tracker_ids"] if self.ids_file.exists() else {}
        for name in dict.fromkeys(names):
            with _explained(name):
                start = _start_wandb if name == "wandb" else _start_mlflow
                tracker, run_id = start(self.ids_file.parent.absolute(), ids.get(name))
                self._started[name] = tracker
                if name == "wandb" or name not in ids:  # MLflow takes each setting only once.
                    tracker.store_init_configuration(dict(settings))
            ids[name] = run_id
            write_json(self.ids_file, {"tracker_ids": ids})

    def log(self, values: Mapping[str, float], step: int) -> None:
        for name, tracker in self._started.items():
            with _explained(name):
                tracker.log(dict(values), step=step)

    def finish(self) -> None:
        while self._started:
            name, tracker = self._started.popitem()
            with _explained(name):
                tracker.finish()


def _start_wandb(run: Path, run_id: str | None) -> tuple[Any, str]:
    from accelerate.tracking import WandBTracker

    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    run_id = run_id or secrets.token_hex(8)
    # It would upload the command line and the terminal's text, which may hold a URL's password.
    private = {"x_disable_meta": True, "console": "off"}
    tracker = WandBTracker(
        os.environ.get("WANDB_PROJECT", PROJECT),
        id=run_id,
        resume="allow",
        name=run.name,
        dir=run,
        settings=private,
    )
    tracker.start()
    return tracker, run_id


def _start_mlflow(run: Path, run_id: str | None) -> tuple[Any, str]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from accelerate.tracking import MLflowTracker

    tracker = MLflowTracker(PROJECT, run_id=run_id, run_name=run.name)
    tracker.start()
    return tracker, tracker.active_run.info.run_id


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The clients' errors share no base class.
        raise UserError(
            f"{name} failed: {first_line(error)}. Check its login and address, or run the same command "
            "with --train.trackers [] to go on without it."
        ) from error
