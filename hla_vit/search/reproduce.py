"""Runs the paper's experiments as grids over seeds, and sets the results beside the paper's."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

from hla_vit.config import Config, flatten
from hla_vit.errors import UserError
from hla_vit.evaluation.metrics import wilson_interval
from hla_vit.files import read_json, write_text
from hla_vit.packing.summary import TITLES
from hla_vit.report.page import Chart, Section, Series, Table, as_latex, as_markdown, write_page
from hla_vit.search import driver
from hla_vit.search.cluster import connected
from hla_vit.search.conclusions import mean_and_spread, verdict
from hla_vit.search.display import live_trials
from hla_vit.search.journal import Journal, Trial, opened_journal
from hla_vit.search.paper import EXPERIMENTS, RECALLS, Row
from hla_vit.search.resources import Resources
from hla_vit.search.status import Status
from hla_vit.search.study import Study
from hla_vit.training.objective import training_flop

Result = dict[str, Any]


class Reproduction:
    def __init__(self, config: Config, experiments: Sequence[str], seeds: int) -> None:
        self.study = Study(config)
        self.experiments = list(dict.fromkeys(experiments))
        self.seeds = [(config.seed + offset) % 2**32 for offset in range(seeds)]
        self.dataset = self.study.pack.manifest["dataset"]
        self.split = "test" if config.eval.test and self.study.pack.count("test") else "val"
        rows = [row for name in self.experiments for row in EXPERIMENTS[name][1]]
        self.study.check_can_vary(
            (setting for row in rows for setting in row.changes.items()),
            "Drop it, or choose other experiments with --only.",
        )
        self.trials = {trial.name: trial for row in rows for trial in self._trials_of(row)}

    def _trials_of(self, row: Row) -> list[Trial]:
        """Named by what they change, so that tables which share a configuration share its runs."""
        shared = flatten(self.study.config)
        changes = {name: value for name, value in row.changes.items() if value != shared[name]}
        stem = (
            "-".join(f"{name.partition('.')[2]}={value}".lower() for name, value in changes.items())
            or "default"
        )
        return [self.study.trial(f"{stem}-seed{seed}", changes | {"seed": seed}) for seed in self.seeds]

    def plan(self) -> list[str]:
        study, runs = self.study, len(self.trials)
        steps = sum(trial.total_steps for trial in self.trials.values())
        images = steps * study.config.train.batch_size
        size = 4 * sum(parameter.numel() for parameter in study.network.parameters())
        return [
            *(
                f"{title} ({len(rows)} x {len(self.seeds)} seeds)"
                for title, rows in map(EXPERIMENTS.__getitem__, self.experiments)
            ),
            f"{runs} distinct runs of '{study.config.preset}': {steps:,} steps, {images:,} images, about "
            f"{images * training_flop(study.network) / 1e15:,.2f} PFLOP and {runs * size / 1e9:.2f} GB of "
            f"models. At 1,000 images/s that is {images / 3.6e6:,.1f} device-hours.",
        ]

    def run(self, resources: Resources) -> list[Section]:
        study = self.study
        with opened_journal(study.config.run_folder, study.identity("reproduce")) as journal:
            trials = [journal.add(trial) for trial in self.trials.values()]
            if any(not trial.status.has_ended for trial in trials):
                with connected(resources) as allocation, live_trials(journal, []) as show:
                    driver.run(
                        driver.Work(
                            journal,
                            study.config,
                            f"val_{study.metric}",
                            iter(trials),
                            show,
                            expected_trials=len(trials),
                        ),
                        allocation,
                    )
            sections = self._sections(journal)
            title = f"HLA-ViT's experiments on {TITLES.get(self.dataset, study.pack.folder.name)}"
            write_page(journal.folder / "report.html", title, sections)
            write_text(journal.folder / "tables.md", as_markdown(title, sections))
            write_text(journal.folder / "tables.tex", as_latex(sections))
        return sections

    def _results(self, journal: Journal, row: Row) -> list[Result]:
        trials = [
            journal.trials[trial.name] for trial in self._trials_of(row) if trial.name in journal.trials
        ]
        return [
            read_json(journal.run_folder(t) / "result.json") for t in trials if t.status is Status.FINISHED
        ]

    def _sections(self, journal: Journal) -> list[Section]:
        sections, examples = [], []
        for name, (title, rows) in EXPERIMENTS.items():
            results = [self._results(journal, row) for row in rows]
            # Tables that an earlier command completed stay in the report.
            if any(results) and (name in self.experiments or all(results)):
                examples += [runs[0] for runs in results if runs]
                parts = self._by_class(results[0]) if name == "table3" else self._accuracies(rows, results)
                sections.append(Section(title, parts))
        faults = [
            f"{t.name} {t.status}: {t.message}"
            for t in journal.trials.values()
            if t.status is not Status.FINISHED
        ]
        if not sections:
            raise UserError(f"No run finished; their logs are in {journal.folder / 'trials'}. {faults[0]}")
        shared = [
            text
            for text in examples[0]["deviations_from_paper"]
            if all(text in e["deviations_from_paper"] for e in examples)
        ]
        method = [
            f"Scores are percentages on {self.split}, as the mean ± standard deviation over seeds. The "
            "interval is the 95% range that sampling the images alone allows. Each run's weights were "
            "chosen on val; the paper chose λ and depth on test, and reports single runs.",
            examples[0]["data"]["official_counts"] or "The paper has no figures for this dataset.",
            f"Each run took {examples[0]['steps']:,} steps; the paper doesn't say how long it trained.",
            f"Settings: {'; '.join(shared)}.",
            *faults,
        ]
        return [*sections, Section("Where this differs from the paper", method)]

    def _cells(self, scores: list[float], count: int, reported: float | None) -> list[str]:
        interval = (
            " to ".join(f"{100 * edge:.1f}" for edge in wilson_interval(mean(scores), count))
            if scores and count
            else "n/a"
        )
        return [mean_and_spread(scores), interval, "n/a" if reported is None else f"{reported:g}"]

    def _accuracies(self, rows: list[Row], results: list[list[Result]]) -> list[str | Table | Chart]:
        count, cells, scores = self.study.pack.count(self.split), [], {}
        for row, runs in zip(rows, results, strict=True):
            scores[row.label] = [run[self.split]["accuracy"] for run in runs]
            val = mean_and_spread([run["val"]["accuracy"] for run in runs])
            cells.append(
                [
                    row.label,
                    str(len(runs)),
                    val,
                    *self._cells(scores[row.label], count, row.reported.get(self.dataset)),
                ]
            )
        parts: list[str | Table | Chart] = [
            Table(["", "seeds", "val", self.split, "interval", "paper"], cells)
        ]
        if len(rows) > 1:
            points = [(label, 100 * score) for label, runs in scores.items() for score in runs]
            parts += [
                verdict(scores),
                Chart("", f"{self.split} accuracy of each seed (%)", [Series(points, joined=False)]),
            ]
        return parts

    def _by_class(self, runs: list[Result]) -> list[str | Table | Chart]:
        reported, cells = RECALLS.get(self.dataset, {}), []
        for name, first in runs[0][self.split]["per_class"].items():
            recalls = [run[self.split]["per_class"][name]["recall"] for run in runs]
            cells.append(
                [name, f"{first['count']:,}", *self._cells(recalls, first["count"], reported.get(name))]
            )
        means = [run[self.split]["mean_class_accuracy"] for run in runs]
        cells.append(["mean over classes", "", *self._cells(means, 0, reported.get("mean"))])
        note = ""
        if reported and "contempt" in self.study.pack.classes:
            note = "The paper's mean leaves out contempt."
        return [Table(["class", "images", "recall", "interval", "paper"], cells), note]
