"""A run's folder: who may write it, whether a command may continue it, and its logs."""

import dataclasses
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from hla_vit.config import Config, differences, flatten, portable, recipe, to_yaml
from hla_vit.errors import UserError, some
from hla_vit.files import read_json, read_json_lines, sole_writer, write_json, write_text, writing
from hla_vit.text import without_secrets

LOCK_PATIENCE_S = 5


def write_config(path: Path, config: Config, comment: str = "") -> None:
    """For use from any folder, and for sharing: without a URL's password."""
    data = config.data and without_secrets(config.data)
    write_text(path, comment + to_yaml(portable(dataclasses.replace(config, data=data))))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.data, self.metrics, self.result = (
            path / name for name in ("config.yaml", "data.json", "metrics.jsonl", "result.json")
        )
        self.checkpoints, self.model, self.stop = path / "checkpoints", path / "model", path / "stop"

    @property
    def drawn_faces(self) -> Path:
        return self.path / "drawn-faces"

    def data_location(self) -> str:
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a run, so its pack is unknown. Give one with --data.")
        return yaml.safe_load(self.config.read_bytes())["data"] or str(self.drawn_faces)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        with sole_writer(self.path / ".lock", self.path, LOCK_PATIENCE_S):
            yield

    def check_continues(self, config: Config, fingerprint: str) -> None:
        """Refuses a folder that holds another run, or someone's other files."""
        if not self.data.exists():
            names = sorted(os.listdir(self.path))
            ours = {"checkpoints", "model", "result.json", "metrics.jsonl", "config.yaml", "report.html"}
            if clashes := [name for name in names if name in ours]:
                raise UserError(f"{self.path} is not a run, yet holds {some(clashes)}. Choose another --out.")
            return
        if not self.config.exists() and not self.checkpoints.exists():
            return
        try:
            before = flatten(yaml.safe_load(self.config.read_bytes()))
        except (OSError, yaml.YAMLError, AttributeError):
            raise UserError(
                f"{self.config} is missing or damaged. Restore it, or choose another --out."
            ) from None
        changed = differences(before, recipe(portable(config)))
        if (earlier := read_json(self.data)["fingerprint"]) != fingerprint:
            changed.insert(
                0, f"the data differ: {before['data']} had fingerprint {earlier}, now {fingerprint}"
            )
        if changed:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(changed)}. "
                "Repeat its settings to continue it, or choose another --out."
            )

    def begin(self, config: Config, fingerprint: str) -> None:
        write_json(self.data, {"fingerprint": fingerprint})
        write_config(self.config, dataclasses.replace(config, out=str(self.path.absolute())))


class MetricsLog:
    """metrics.jsonl and TensorBoard, without the steps that a resumed run will repeat."""

    def __init__(self, run: RunFolder, step: int) -> None:
        # Not torch's wrapper, which imports TensorFlow where it is installed.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.path, self._event = run.metrics, Event
        kept = [record for record in read_json_lines(self.path) if record["step"] <= step]
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in kept))
        self.events = run.path / "tensorboard" / f"events.out.tfevents.{time.time_ns()}.hla-vit"
        self._records = RecordWriter
        self._append_event(Event(file_version="brain.Event:2"))
        self._append_event(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def _append_event(self, event: Any) -> None:
        event.wall_time = time.time()
        with writing(self.events):
            self.events.parent.mkdir(exist_ok=True)
            with self.events.open("ab") as file:
                self._records(file).write(event.SerializeToString())

    def write(self, record: dict[str, Any]) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        event = self._event(step=record["step"])
        for name, value in record.items():
            if name != "step" and value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        self._append_event(event)
