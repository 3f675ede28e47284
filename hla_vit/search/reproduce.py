"""The paper's experiments as a sweep, with the results beside the paper's."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

from hla_vit.comparison import tables
from hla_vit.comparison.rows import compare
from hla_vit.comparison.runs import Run, read_run
from hla_vit.config import Config
from hla_vit.errors import UserError
from hla_vit.evaluation.metrics import wilson_interval
from hla_vit.packing.summary import TITLES
from hla_vit.report.page import Part, Section, Table
from hla_vit.search.conclusions import mean_and_spread
from hla_vit.search.journal import Journal
from hla_vit.search.paper import EXPERIMENTS, RECALLS, Row
from hla_vit.search.resources import Resources
from hla_vit.search.status import Status
from hla_vit.search.study import Study
from hla_vit.search.sweep import Sweep

Result = dict[str, Any]


class Reproduction:
    def __init__(self, config: Config, experiments: Sequence[str], seeds: int) -> None:
        if config.train.folds or not config.model.has_classes:
            raise UserError(
                "The paper's tables score classes on a pack's own splits. Drop train.folds and "
                "model.predicts, or use `hla-vit sweep`."
            )
        self.study = Study(config)
        self.experiments = list(dict.fromkeys(experiments))
        self.dataset = self.study.pack.manifest["dataset"]
        self.split = "test" if config.eval.test and self.study.pack.count("test") else "val"
        combinations = [row.changes for name in self.experiments for row in EXPERIMENTS[name][1]]
        self.sweep = Sweep(self.study, "reproduce", combinations, seeds)

    def plan(self) -> list[str]:
        experiments = [EXPERIMENTS[name] for name in self.experiments]
        lines = [f"{title} ({len(rows)} x {len(self.sweep.seeds)} seeds)" for title, rows in experiments]
        return [*lines, self.sweep.cost()]

    def run(self, resources: Resources) -> list[Section]:
        with self.sweep.finished(resources) as journal:
            sections = self._sections(journal)
            title = f"HLA-ViT's experiments on {TITLES.get(self.dataset, self.study.pack.folder.name)}"
            tables.write_tables(journal.folder, title, sections)
        return sections

    def _runs(self, journal: Journal, row: Row) -> list[Run]:
        trials = [journal.trials.get(trial.name, trial) for trial in self.sweep.trials_of(row.changes)]
        return [read_run(journal.run_folder(t), row.label) for t in trials if t.status is Status.FINISHED]

    def _sections(self, journal: Journal) -> list[Section]:
        sections, examples = [], []
        for name, (title, rows) in EXPERIMENTS.items():
            found = [self._runs(journal, row) for row in rows]
            results = [[run.result for run in runs] for runs in found]
            # Tables that an earlier command completed stay in the report.
            if any(results) and (name in self.experiments or all(results)):
                examples += [runs[0] for runs in results if runs]
                parts = self._by_class(results[0]) if name == "table3" else self._accuracies(rows, results)
                sections.append(Section(title, [*parts, *self._differences(found)]))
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
            "Differences are tested on the same images, allowing for the seeds and for every pair of rows.",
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

    def _accuracies(self, rows: list[Row], results: list[list[Result]]) -> list[Part]:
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
        return [Table(["", "seeds", "val", self.split, "interval", "paper"], cells)]

    def _differences(self, found: list[list[Run]]) -> list[Part]:
        comparison = compare([run for runs in found for run in runs], self.split)
        if not comparison.pairs:
            return []
        for row in comparison.rows:
            row.name = row.runs[0].source
        return [tables.verdict(comparison), tables.pair_table(comparison), tables.score_chart(comparison, "")]

    def _by_class(self, runs: list[Result]) -> list[Part]:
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
