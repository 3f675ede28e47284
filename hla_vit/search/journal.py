"""Everything that a search or sweep must remember, in one JSON file that is replaced whole."""

import dataclasses
import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hla_vit.comparison.runs import JOURNAL_FILE
from hla_vit.config import differences
from hla_vit.errors import UserError
from hla_vit.files import read_json, sole_writer, write_json, write_text
from hla_vit.search.folder import check_trial_folders, check_writable
from hla_vit.search.status import Status

FORMAT = 1
_SCRATCH_MARK = "hla-vit-scratch"


@dataclass
class Trial:
    name: str
    changes: dict[str, Any]
    """Its settings, where they are not the shared ones."""
    total_steps: int
    reruns: str | None = None
    """The trial that this one repeats on a fresh seed."""
    status: Status = Status.WAITING
    curve: list[tuple[int, float]] = field(default_factory=list)
    """The step and score of each validation."""
    seconds: float = 0.0
    message: str = ""
    keeps_last: bool = False
    """Whether the run keeps its last weights, not its best."""
    settings_at_fault: bool = False
    """Whether it failed by its own settings. This is not stored, as a resumed search tries it again."""

    def __post_init__(self) -> None:
        self.status = Status(self.status)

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
        self.folder, self.path = folder, folder / JOURNAL_FILE
        self.identity = json.loads(json.dumps(identity))
        self.trials: dict[str, Trial] = {}
        self.seconds = 0.0
        if self.path.exists():
            self._recall(read_json(self.path))
            check_trial_folders(folder, set(self.trials))

    def _recall(self, record: dict[str, Any]) -> None:
        if record["format"] > FORMAT:
            raise UserError(f"{self.path} was written by a newer hla-vit. Upgrade to continue it.")
        if changed := differences(record["identity"], self.identity):
            raise UserError(
                f"{self.folder} holds other work: {'; '.join(changed)}. "
                "Repeat its settings to continue it, or choose another --out."
            )
        self.seconds = record["seconds"]
        try:
            self.trials = {saved["name"]: Trial(**saved) for saved in record["trials"]}
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{self.path} is damaged ({error!r}). Restore it from a copy, or choose another --out."
            ) from error
        for trial in self.trials.values():
            if trial.status in (Status.RUNNING, Status.FAILED):  # What failed may have been the node.
                trial.status, trial.message = Status.WAITING, ""

    def save(self) -> None:
        trials = [dataclasses.asdict(trial) for trial in self.trials.values()]
        for trial in trials:
            del trial["settings_at_fault"]
        write_json(
            self.path,
            {"format": FORMAT, "identity": self.identity, "seconds": self.seconds, "trials": trials},
        )

    def add(self, trial: Trial) -> Trial:
        """Returns the trial of that name, which is an earlier one if the journal has it already."""
        return self.trials.setdefault(trial.name, trial)

    def run_folder(self, trial: Trial) -> Path:
        return self.folder / "trials" / trial.name

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder that every node sees."""
        for mark in self.folder.glob(f".ray-*/{_SCRATCH_MARK}"):  # Left by a search that was killed.
            if mark.is_file() and mark.read_bytes() == mark.parent.name.encode():
                shutil.rmtree(mark.parent, ignore_errors=True)
        folder = self.folder / f".ray-{secrets.token_hex(8)}"
        write_text(folder / _SCRATCH_MARK, folder.name)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def opened_journal(folder: Path, identity: dict[str, Any]) -> Iterator[Journal]:
    folder = folder.expanduser().absolute()
    check_writable(folder)
    with sole_writer(folder / ".lock", folder):
        yield Journal(folder, identity)


def stored_identity(folder: Path) -> dict[str, Any]:
    """What the work in `folder` began with, if there is any."""
    check_writable(folder)
    journal = folder / JOURNAL_FILE
    return read_json(journal)["identity"] if journal.exists() else {}
