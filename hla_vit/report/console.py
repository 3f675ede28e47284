"""Terminal output: live on a terminal, plain lines in a log file."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from hla_vit.data.index import Pack
from hla_vit.events import Event, Finished, Logged, Notice, Started, Stepped, Stopped
from hla_vit.packing import summary
from hla_vit.packing.labels import SPLITS
from hla_vit.report import page
from hla_vit.text import percent, printable, with_interval


def console(stderr: bool = False) -> Console:
    on_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=None if on_terminal else 200
    )


def say(text: str) -> None:
    print(printable(text), flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> Table:
    """The first `left` columns are text, the others numbers."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        result.add_column(
            Text(printable(heading)), justify="left" if index < left else "right", overflow="fold"
        )
    for row in rows:
        result.add_row(*(Text(printable(str(cell))) for cell in row))
    return result


def progress_bar() -> Progress:
    output = console()
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    return Progress(
        *columns, console=output, transient=True, disable=not output.is_terminal, refresh_per_second=2
    )


def show_pack(pack: Pack) -> None:
    manifest, pixels = pack.manifest, pack.pixels
    say(
        f"{pack.folder}: {summary.TITLES.get(manifest['dataset'], manifest['dataset'])}, labels: "
        f"{manifest['label_rule']}, {pixels.size}x{pixels.size} {'grey' if pixels.grey else 'RGB'}"
    )
    rows = [[name, *(f"{manifest['counts'][split][name]:,}" for split in SPLITS)] for name in pack.classes]
    console().print(
        table(["class", *SPLITS], [*rows, ["total", *(f"{pack.count(split):,}" for split in SPLITS)]])
    )
    say("\n".join(summary.findings(pack)))


def headline(name: str, scores: dict[str, Any]) -> str:
    parts = []
    if "accuracy" in scores:
        parts.append(f"accuracy {with_interval(scores)} on {scores['count']:,} images")
        parts.append(f"mean class accuracy {percent(scores['mean_class_accuracy'])}")
    if (affect := scores.get("affect")) and affect["count"]:
        parts += [
            f"{axis} CCC {affect[axis]['ccc']:.3f} and RMSE {affect[axis]['rmse']:.3f}"
            for axis in ("valence", "arousal")
        ]
    lines = [f"{name}: {', '.join(parts)}"]
    lines += [f"  {headline(pack, own)}" for pack, own in scores.get("by_pack", {}).items()]
    return "\n".join(lines)


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def _progress_text(record: dict[str, Any]) -> str:
    return (
        f"epoch {record['epoch']:.2f}  loss {_number(record['loss'])}  {record['images_per_s']:,.1f} images/s"
    )


def _step_line(record: dict[str, Any]) -> str:
    terms = [f"{name[5:]} {_number(value)}" for name, value in record.items() if name.startswith("loss_")]
    parts = [f"epoch {record['epoch']:.2f}", f"loss {_number(record['loss'])}"]
    if len(terms) > 1 and record["loss"] is not None:
        parts += [f"({', '.join(terms)})"]
    parts += [
        f"grad norm {_number(record['grad_norm'])}",
        f"lr {record['lr']:.2e}",
        f"{record['images_per_s']:,.1f} images/s",
        f"utilisation {record['utilisation']:.0%}",
        f"{record['memory_gb']:.1f} GB",
        f"host {record['host_share']:.1%}",
        f"data wait {record['data_wait']:.1%}",
    ]
    if record["skipped_steps"]:
        parts.append(f"{record['skipped_steps']} steps skipped")
    if "val_accuracy" in record:
        parts.append(f"val {percent(record['val_accuracy'])}")
    if "val_ccc" in record:
        parts.append(f"val CCC {record['val_ccc']:.3f}")
    return "  ".join(parts)


def _say_started(event: Started) -> None:
    facts = event.description
    images = f"{facts['training_images']:,} images" + (", balanced," if facts["balanced"] else "")
    how = [f"{facts['world_size']} x {facts['device']}", facts["precision"]]
    if facts["parallelism"] != "none":
        how[0] += f" ({facts['parallelism']})"
    if facts["batch_norm"] != "none":
        how.append(f"BatchNorm {facts['batch_norm']}")
    if facts["compiled"]:
        how.append(f"compiled ({', '.join(facts['compiled_parts'])})")
    if facts["cuda_graph"]:
        how.append("replayed on the CPU" if facts["device"].startswith("CPU") else "CUDA graphs")
    say(
        f"Training '{facts['preset']}' ({facts['parameters'] / 1e6:.2f}M parameters) on {images} for "
        f"{event.total_steps:,} steps\n{', '.join(how)}"
    )
    if event.step:
        say(f"Resuming from the checkpoint of step {event.step:,}.")


def _say_finished(event: Finished) -> None:
    result = event.result
    for name in ("val", "test"):
        if name in result:
            say(headline(name, result[name]))
    if best := result.get("best_on_test"):
        say(f"best on test: {percent(best['accuracy'])}. {best['note']}")
    if result["data"]["synthetic"]:
        say("These faces are synthetic: the scores show that everything works, and nothing about real faces.")
    say(f"The weights of step {result['selected_step']:,} and the results are in {event.folder}")


def show_training(events: Iterable[Event]) -> None:
    with progress_bar() as bar:
        task, total = bar.add_task("starting", total=None), 0
        for event in events:
            match event:
                case Notice(text):
                    say(text)
                case Started(_, step, total):
                    _say_started(event)
                    bar.reset(task, total=total, completed=step, description="training")
                case Stepped(step):
                    bar.update(task, completed=step)
                case Logged(record):
                    bar.update(task, completed=record["step"], description=_progress_text(record))
                    if bar.disable or "validation_s" in record:
                        say(f"step {record['step']:>{len(str(total))}}/{total}  {_step_line(record)}")
                case Stopped(step):
                    say(f"Stopped and saved at step {step:,}. The same command resumes.")
                case Finished():
                    _say_finished(event)


def show_sections(sections: Iterable[page.Section]) -> None:
    """The text and tables of a report."""
    for section in sections:
        say(f"\n{section.title}")
        for part in section.parts:
            if isinstance(part, page.Table):
                console().print(table(*part))
            elif isinstance(part, str) and part:
                say(part)
