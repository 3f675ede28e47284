"""metrics.jsonl and TensorBoard's files."""

import json
import time
from collections.abc import Mapping
from typing import Any

from hla_vit.files import read_json_lines, write_text, writing
from hla_vit.training.run_folder import RunFolder


def scalars(record: Mapping[str, Any]) -> dict[str, float]:
    """A log line's numbers, each rank's under a name of its own."""
    values = {
        name: value for name, value in record.items() if name != "step" and isinstance(value, int | float)
    }
    for rank, figures in enumerate(record.get("ranks", ())):
        values |= {f"{name}/rank{rank}": value for name, value in figures.items()}
    return values


class MetricsLog:
    """It starts by dropping the steps that a resumed run will repeat."""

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
        for name, value in scalars(record).items():
            event.summary.value.add(tag=name, simple_value=value)
        self._append_event(event)
