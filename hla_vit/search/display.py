"""A search as people see it: the live table, the closing lines and the HTML report."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rich.live import Live

from hla_vit.evaluation.metrics import wilson_interval
from hla_vit.report import console
from hla_vit.report.page import Chart, Section, Series, Table, write_page
from hla_vit.search.conclusions import mean_and_spread, verdict
from hla_vit.search.journal import Journal, Trial
from hla_vit.search.status import Status
from hla_vit.text import percent

_WINNER = "#e8890c"
_NAMED = ("#1f6fb4", "#2a9d62", "#17a2b8")
"""For the curves of the runners-up."""
_COLOURS = {
    Status.FINISHED: "#7fa8cf",
    Status.STOPPED: "#9aa3ad",
    Status.DIVERGED: "#d1402f",
    Status.FAILED: "#7a3fa0",
}


def _short(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def trial_table(trials: Sequence[Trial], names: Sequence[str]) -> Table:
    rows = [
        [
            trial.name,
            trial.status.label,
            *(_short(trial.changes.get(name, "")) for name in names),
            f"{trial.step:,}/{trial.total_steps:,}",
            percent(trial.score if trial.curve else None),
        ]
        for trial in sorted(trials, key=lambda trial: (trial.status is not Status.RUNNING, -trial.score))
    ]
    return Table(["trial", "status", *names, "steps", "val"], rows, left=2)


@contextmanager
def live_trials(journal: Journal, names: Sequence[str]) -> Iterator[Callable[[Trial], None]]:
    """Yields what to call when a trial changes. A log file gets a line for each change instead."""
    output = console.console()

    def as_line(trial: Trial) -> None:
        table = trial_table([trial], names)
        name, status, *cells = table.rows[0]
        facts = "  ".join(
            f"{heading} {cell}" for heading, cell in zip(table.headings[2:], cells, strict=True)
        )
        console.say(f"{name} {status}  {facts}  {trial.message}".rstrip())

    if not output.is_terminal:
        yield as_line
        return
    with Live(console=output, auto_refresh=False, transient=True) as live:

        def redraw(trial: Trial) -> None:
            if trial.message:
                as_line(trial)
            headings, rows, left = trial_table(list(journal.trials.values()), names)
            live.update(console.table(headings, rows[: max(3, output.height - 6)], left), refresh=True)

        yield redraw


@dataclass(frozen=True)
class Findings:
    folder: Path
    metric: str
    trials: list[Trial]
    best: Trial
    is_logarithmic: dict[str, bool]
    """For each searched setting."""
    rungs: list[float]
    reruns: dict[str, list[float]]
    fusion: list[tuple[float, float]]
    val_images: int
    exhausted: bool
    """Whether every point of a finite space has been tried."""

    def lines(self) -> list[str]:
        best = self.best
        settings = ", ".join(f"{name} {_short(best.changes[name])}" for name in self.is_logarithmic)
        luck = "The best of several scores is optimistic"
        if self.metric.endswith("accuracy"):
            low, high = wilson_interval(best.score, self.val_images)
            luck += (
                f", and sampling {self.val_images:,} val images alone allows ±{50 * (high - low):.1f} points"
            )
        counts = Counter(trial.status.label for trial in self.trials)
        stopped = [trial for trial in self.trials if trial.status is Status.STOPPED]
        saved, whole = sum(t.total_steps - t.step for t in stopped), sum(t.total_steps for t in self.trials)
        lines = [
            f"Best: {best.name}, val {self.metric.replace('_', ' ')} {percent(best.score)}, with {settings}.",
            f"Trials: {', '.join(f'{count} {status}' for status, count in counts.items())}. "
            f"Early stopping saved {saved:,} of {whole:,} steps ({saved / whole:.0%}).",
            verdict(self.reruns)
            if self.reruns
            else f"{luck}. --confirm 3 reruns the leaders and the default on fresh seeds.",
        ]
        if self.exhausted:
            lines.append("Every point of the space has been tried.")
        if self.fusion:
            weight, score = max(self.fusion, key=lambda point: (point[1], -abs(point[0] - 0.5)))
            lines.append(
                f"Fusing its logits at a local weight of {weight:g} gives {percent(score)} on the same val "
                "images (--model.fusion_local)."
            )
        return lines


def _by_status(trials: list[Trial]) -> Iterator[tuple[str, str, list[Trial]]]:
    for status, colour in reversed(_COLOURS.items()):
        if group := [trial for trial in trials if trial.status == status and trial.curve]:
            yield status.label, colour, group


def _in_percent(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    return [(x, 100 * score) for x, score in points]


def _curves(findings: Findings) -> list[Series]:
    """The leaders by name and on top. The other trials are told apart by their status."""
    best = findings.best
    finished = [trial for trial in findings.trials if trial.status is Status.FINISHED and trial is not best]
    named = list(zip(sorted(finished, key=lambda trial: -trial.score), _NAMED, strict=False))
    others = [t for t in findings.trials if t is not best and all(t is not leader for leader, _ in named)]
    curves = []
    for word, colour, group in _by_status(others):
        label = group[0].name + f" ({word})" if len(group) == 1 else f"{len(group)} {word}"
        curves += [Series(_in_percent(t.curve), label if t is group[0] else "", colour) for t in group]
    curves += [Series(_in_percent(trial.curve), trial.name, colour) for trial, colour in reversed(named)]
    return [*curves, Series(_in_percent(best.curve), f"{best.name} (best)", _WINNER)]


def _scatter(findings: Findings, name: str, axis: str) -> Chart:
    best = findings.best
    groups = [*_by_status([trial for trial in findings.trials if trial is not best])]
    groups.append((f"{best.name} (best)", _WINNER, [best]))
    series = [
        Series([(_position(t.changes[name]), 100 * t.score) for t in group], label, colour, joined=False)
        for label, colour, group in groups
    ]
    return Chart(name, axis, series, findings.is_logarithmic[name], title=f"Score against {name}")


def write_search_report(findings: Findings) -> None:
    trials, axis = findings.trials, f"val {findings.metric.replace('_', ' ')} (%)"
    curves = Chart("step", axis, _curves(findings), title="Each trial's score as it trains")
    scatters = [_scatter(findings, name, axis) for name in findings.is_logarithmic]
    rungs = ", ".join(f"{rung:.0%}" for rung in findings.rungs)
    sections = [
        Section("Result", findings.lines()),
        Section(
            "Learning curves",
            [f"Rungs lie at {rungs} of a trial's steps." if rungs else "", curves],
        ),
        Section(
            "Score against each setting",
            ["A trial that stopped early shows its best score until then.", *scatters],
        ),
    ]
    if findings.reruns:
        rows = [[name, str(len(scores)), mean_and_spread(scores)] for name, scores in findings.reruns.items()]
        sections.append(
            Section("Reruns on fresh seeds", [Table(["settings", "seeds", f"{axis} ± s.d."], rows)])
        )
    if findings.fusion:
        series = [Series(_in_percent(findings.fusion))]
        chart = Chart(
            "weight of the local stream", axis, series, title=f"Fusing {findings.best.name}'s streams"
        )
        sections.append(Section("Fusion weight", [chart]))
    faults = [f"{trial.name}: {trial.message}" for trial in trials if trial.message]
    sections.append(Section("Trials", [trial_table(trials, list(findings.is_logarithmic)), *faults]))
    write_page(findings.folder / "report.html", f"Search: {findings.folder.name}", sections)


def _position(value: object) -> float | str:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else str(value)
