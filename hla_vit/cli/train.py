import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hla_vit.config import parse
from hla_vit.errors import Diverged, LostRank, UserError
from hla_vit.events import Event, Finished, Started, Stopped
from hla_vit.files import write_text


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
    words = {Started: "running", Stopped: "stopped", Finished: "finished"}
    try:
        for event in events:
            if word := words.get(type(event)):
                write_text(outcome, word)
            yield event
    except LostRank:
        raise
    except UserError as error:
        write_text(outcome, f"{'diverged' if isinstance(error, Diverged) else 'refused'}\n{error}")
        raise
