"""The real clients: W&B offline, and MLflow with a local store."""

import json
import sqlite3
import sys

import pytest

from tests.helpers import ROOT, finish, losses, start

PROGRAM = """
import sys
from pathlib import Path
from tests.helpers import train, train_until

data, out = map(Path, sys.argv[1:])
settings = {"train__trackers": "wandb,mlflow", "train__max_steps": 6, "train__checkpoint_every": 3}
train_until(4, data, out, **settings)
train(data, out, **settings)
"""


def test_a_resumed_run_continues_its_records(loopback, data, tmp_path):
    store, out = tmp_path / "mlflow.db", tmp_path / "run"
    environment = {
        "WANDB_MODE": "offline",
        "MLFLOW_TRACKING_URI": f"sqlite:///{store}",
        "PYTHONPATH": str(ROOT),
    }
    finish(start(loopback, sys.executable, "-c", PROGRAM, data, out, env=environment, cwd=tmp_path))
    ids = json.loads((out / "trackers.json").read_text())["tracker_ids"]

    mlflow = sqlite3.connect(store)
    assert mlflow.execute("select run_uuid, status from runs").fetchall() == [(ids["mlflow"], "FINISHED")]
    assert dict(mlflow.execute("select key, value from params"))["train.lr"] == "0.001"
    logged = dict(mlflow.execute("select step, value from metrics where key = 'loss'"))
    assert logged == pytest.approx(dict(enumerate(losses(out), 1)))

    first, second = sorted(out.glob(f"wandb/offline-run-*/run-{ids['wandb']}.wandb"))
    for file, steps in (first, range(4)), (second, range(3, 6)):
        assert [
            step for step, loss in enumerate(losses(out)) if repr(loss).encode() in file.read_bytes()
        ] == list(steps)
