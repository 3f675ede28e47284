"""Everything that a search or grid must remember, in one JSON file that is replaced whole."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hla_vit.config import differences
from hla_vit.errors import UserError, some
from hla_vit.files import read_json, sole_writer, write_json

FORMAT = 1
ENDED = ("finished", "stopped", "diverged", "failed")


@dataclass
class Trial:
    name: str
    changes: dict[str, Any]
    """Its settings, where they are not the shared ones."""
    total_steps: int
    reruns: str | None = None
    """The trial that this one repeats on a fresh seed."""
    status: str = "waiting"
    """waiting, running, or one of ENDED; stopped means stopped early."""
    curve: list[tuple[int, float]] = field(default_factory=list)
    """The step and score of each validation."""
    seconds: float = 0.0
    message: str = ""
    keeps_last: bool = False

    @property
    def step(self) -> int:
        return self.curve[-1][0] if self.curve else 0

    @property
    def score(self) -> float:
        """Of the weights that the run would keep."""
        candidates = self.curve[-1:] if self.keeps_last else self.curve
        return max((score for _, score in candidates), default=0.0)


class Journal:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self.folder, self.path = folder, folder / "journal.json"
        self.identity = json.loads(json.dumps(identity))
        self.trials: dict[str, Trial] = {}
        self.seconds = 0.0
        if self.path.exists():
            self._recall(read_json(self.path))
        elif foreign := [name for name in sorted(os.listdir(folder)) if not name.startswith(".")]:
            raise UserError(f"{folder} holds other files ({some(foreign)}). Choose a new or empty --out.")

    def _recall(self, record: dict[str, Any]) -> None:
        if record["format"] > FORMAT:
            raise UserError(f"{self.path} was written by a newer hla-vit. Upgrade to continue it.")
        if changed := differences(record["identity"], self.identity):
            raise UserError(
                f"{self.folder} holds other work: {'; '.join(changed)}. "
                "Repeat its settings to continue it, or choose another --out."
            )
        self.seconds = record["seconds"]
        for saved in record["trials"]:
            self.trials[saved["name"]] = trial = Trial(**saved)
            if trial.status in ("running", "failed"):  # What failed may have been the node.
                trial.status, trial.message = "waiting", ""

    def save(self) -> None:
        trials = [dataclasses.asdict(trial) for trial in self.trials.values()]
        write_json(
            self.path,
            {"format": FORMAT, "identity": self.identity, "seconds": self.seconds, "trials": trials},
        )

    def add(self, trial: Trial) -> Trial:
        """Or the trial of that name that is already known."""
        return self.trials.setdefault(trial.name, trial)

    def run_folder(self, trial: Trial) -> Path:
        return self.folder / "trials" / trial.name


@contextmanager
def opened_journal(folder: Path, identity: dict[str, Any]) -> Iterator[Journal]:
    folder = folder.expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with sole_writer(folder / ".lock", folder):
        yield Journal(folder, identity)
