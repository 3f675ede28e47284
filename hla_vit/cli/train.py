import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hla_vit.config import parse
from hla_vit.errors import Diverged, LostRank, OutOfMemory, UnusableGpu, UserError
from hla_vit.events import Event, Finished, Started, Stopped
from hla_vit.files import write_text
from hla_vit.text import printable, without_secrets

# The first line of a job's outcome file.
_STAGES: dict[type, str] = {Started: "running", Stopped: "stopped", Finished: "finished"}
_FAILURES: dict[type, str] = {Diverged: "diverged", OutOfMemory: "out-of-memory", UnusableGpu: "unusable-gpu"}


def run(arguments: Sequence[str]) -> None:
    config = parse(arguments)

    from hla_vit.report.console import show_training
    from hla_vit.training.trainer import fit

    # A batch script or a search asks for a stop in this folder, and reads there how the job ended.
    job = Path(folder) if (folder := os.environ.get("HLA_VIT_JOB_DIR")) else None
    events = fit(config, job and job / "stop")
    if os.environ.get("RANK", "0") != "0":
        for _ in events:
            pass
    else:
        show_training(_noting_outcome(events, job / "outcome") if job else events)


def _noting_outcome(events: Iterable[Event], outcome: Path) -> Iterator[Event]:
    try:
        for event in events:
            if word := _STAGES.get(type(event)):
                write_text(outcome, word)
            yield event
    except LostRank:
        raise
    except UserError as error:
        word = _FAILURES.get(type(error), "refused")
        write_text(outcome, f"{word}\n{printable(without_secrets(str(error)))}")
        raise
