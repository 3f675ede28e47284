"""The one training loop. `fit` yields events: a terminal prints them, a test collects them."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hla_vit.config import Config, flatten
from hla_vit.data.batch import Batch
from hla_vit.data.cache import open_data
from hla_vit.data.index import Pack
from hla_vit.data.loader import TrainingLoader
from hla_vit.errors import Diverged
from hla_vit.events import Event, Finished, Logged, Notice, Started, Stepped, Stopped
from hla_vit.model.network import HlaVit
from hla_vit.training import checkpoint, facts, results, trackers
from hla_vit.training.background import BackgroundWriter
from hla_vit.training.checkpoint import Checkpoint
from hla_vit.training.failures import explained_failures
from hla_vit.training.learner import Learner
from hla_vit.training.metrics_log import MetricsLog, scalars
from hla_vit.training.monitor import Monitor, Profiler
from hla_vit.training.plan import Plan, first_network
from hla_vit.training.rehearsal import Rehearsal
from hla_vit.training.run_folder import RunFolder, shared_form
from hla_vit.training.runtime import Runtime
from hla_vit.training.schedule import learning_rate
from hla_vit.training.stopping import StopRequest
from hla_vit.training.validation import Progress, Validator, WithNotices, headline_scores


def fit(config: Config, stop_file: Path | None = None) -> Iterator[Event]:
    """Trains, resumes or recalls the run in `config.out`. Every rank calls this and gets the events."""
    with explained_failures(config), ExitStack() as held:
        trackers.check_installed(config.train.trackers)
        runtime = Runtime(config.train)
        run = RunFolder(config.run_folder)
        runtime.on_main(lambda: run.check_writable(config), starting=True)
        if not config.data:
            from hla_vit.packing.drawn_faces import demo_pack

            yield Notice("No --data was given, so this run learns synthetic, drawn cartoon faces.")
            demo_pack(run.drawn_faces)
        pack = open_data(config, run.drawn_faces)

        def claim() -> tuple[str | None, dict[str, Any] | None]:
            held.enter_context(run.locked())
            note, result = run.check_continues(config, pack), run.finished_result()
            if not result:
                results.check_replaceable(run.path)
            run.stop.unlink(missing_ok=True)
            return note, result

        note, result = runtime.on_main(claim, starting=True)
        if result:
            yield Notice(f"{run.path} is already finished. To train again, choose another --out.")
            yield Finished(result, run.path)
        else:
            latest, faults = runtime.on_main(lambda: checkpoint.choose(run.checkpoints), starting=True)
            yield from map(Notice, filter(None, [note, *faults]))
            stop = held.enter_context(
                StopRequest([run.stop, *filter(None, [stop_file])] if runtime.is_main else [])
            )
            trainer = Trainer(config, runtime, run, pack, checkpoint.load(latest) if latest else None)
            try:
                with closing(trainer):
                    yield from trainer.train(stop)
            except Diverged:
                runtime.on_main(run.note_divergence)
                raise
        runtime.close()


class Trainer:
    def __init__(
        self, config: Config, runtime: Runtime, run: RunFolder, pack: Pack, resumed: Checkpoint | None
    ) -> None:
        self.config, self.runtime, self.run, self.pack = config, runtime, run, pack
        self.plan = plan = Plan(config, pack)
        self.progress = Progress(**resumed.record["progress"]) if resumed else Progress()
        self.notes: list[str] = []
        if resumed:
            network = HlaVit(config.model, len(pack.classes), resumed.record["layout"])
        else:
            network, self.notes = first_network(config, pack.classes)
        runtime.gather(None, starting=True)  # Until every rank has its data and weights.
        self.learner = Learner(plan, runtime, network, resumed)
        self.rehearsal = Rehearsal(self.learner, plan.total_steps)
        self.validator = Validator(
            self.learner, plan, self.progress, resumed.group("best") if resumed else {}
        )
        runtime.on_main(
            lambda: run.begin(
                config, pack.fingerprint, facts.hashes_of_weights(self.learner, self.validator.model)
            )
        )
        if not resumed:
            runtime.on_main(plan.remember_origin)
        self.loader = TrainingLoader(
            plan.images,
            plan.order,
            self.learner.objective.draw_widths,
            runtime.device,
            config.train.soft_labels,
            config.train.label_smoothing,
            runtime.rank,
            runtime.world_size,
            config.model.has_affect,
        )
        passes = config.train.passes_per_image
        flop = passes * self.learner.objective.flop * config.train.batch_size / runtime.world_size
        self.monitor = Monitor(runtime, flop, self.progress.step)
        self.earlier_seconds = Counter(self.progress.seconds_by_activity)
        self.log = MetricsLog(run, self.progress.step) if runtime.is_main else None
        self.writer, self.trackers = BackgroundWriter(), trackers.Trackers(run.trackers)
        self.profiler: Profiler | None = None
        self.saved_at = self.clock = time.monotonic()

    def train(self, stop: StopRequest) -> Iterator[Event]:
        train, progress = self.config.train, self.progress
        yield from map(Notice, [*self.notes, *facts.cautions(self.learner, self.plan)])
        if self.runtime.is_main and train.trackers:
            self.writer.submit(
                partial(self.trackers.start, train.trackers, flatten(shared_form(self.config)))
            )
        self.runtime.on_main(self.writer.wait, starting=True)
        end = progress.step if self.validator.is_out_of_patience else self.plan.total_steps
        steps = range(progress.step, end)
        if steps:
            yield from self.rehearsal.run(self.loader.read)
        yield Started(
            facts.description(self.learner, self.plan, self.rehearsal.fallbacks),
            progress.step,
            self.plan.total_steps,
        )
        if steps and train.profile:
            name = f"rank{self.runtime.rank}.{time.time_ns()}.pt.trace.json"
            self.profiler = Profiler(self.run.path / "profile" / name, steps)
        if (yield from self.take_steps(steps, stop)):
            self.runtime.on_main(self.writer.wait)
            self.runtime.on_main(lambda: self.run.stop.unlink(missing_ok=True))
            yield Stopped(progress.step)
            return
        if progress.step < self.plan.total_steps:
            yield Notice(f"The run ends early, after {train.patience} validations without a gain on val.")
        yield Finished((yield from self.finish()), self.run.path)

    def take_steps(self, steps: range, stop: StopRequest) -> Generator[Event, None, bool]:
        """Returns whether a request stopped the run before its end."""
        train, plan, progress, runtime = self.config.train, self.plan, self.progress, self.runtime
        stopwatch = self.monitor.stopwatch
        stopwatch.switch("data")
        for batch in self.loader.batches(steps):
            stopwatch.switch("host")
            lr = learning_rate(train, progress.step, plan.total_steps, plan.order.steps_per_epoch)
            self.step(batch, lr)
            wishes = [stop.poll(), self.wants_to_save()]
            with stopwatch.doing("device"):  # It waits only for a rank whose device is behind.
                stopping, overdue = runtime.any_rank(wishes)
            last = progress.step == plan.total_steps
            validating = last or progress.step % plan.validate_every == 0
            logging = validating or progress.step % train.log_every == 0
            saving = stopping or overdue or progress.step % (train.checkpoint_every or math.inf) == 0
            if logging or saving:
                with stopwatch.doing("device"):
                    self.learner.guard.check(progress.step, last)
            record = (yield from self.write_log_line(lr, validating)) if logging else None
            last = last or self.validator.is_out_of_patience
            if saving or last:
                with stopwatch.doing("saving"):
                    self.save()
            yield Logged(record) if record else Stepped(progress.step)
            if last or stopping:
                stopwatch.switch("other")
                return not last
            stopwatch.switch("data")
        return False

    def wants_to_save(self) -> bool:
        """True once in each interval. Also after a failed write, since saving tells all ranks of that."""
        overdue = time.monotonic() - self.saved_at > 60 * self.config.train.checkpoint_minutes
        if overdue:
            self.saved_at = time.monotonic()
        return self.runtime.is_main and (overdue or bool(self.writer.error))

    def step(self, batch: Batch, lr: float) -> None:
        step, stopwatch = self.progress.step, self.monitor.stopwatch
        if self.profiler:
            with stopwatch.doing("other"):
                self.profiler.before(step)
        # On a CPU the call returns only once its arithmetic is done.
        with stopwatch.doing("device" if self.runtime.device.type == "cpu" else "host"):
            self.learner.step(batch, step, lr)
        self.monitor.limit_lead()
        if self.profiler:
            with stopwatch.doing("other"):
                self.profiler.after(step)
        self.progress.step += 1

    def write_log_line(self, lr: float, validating: bool) -> WithNotices[dict[str, Any]]:
        step, guard, stopwatch = self.progress.step, self.learner.guard, self.monitor.stopwatch
        record: dict[str, Any] = {"step": step, "epoch": step / self.plan.order.steps_per_epoch}
        for name, mean in zip(
            guard.names, np.mean(self.runtime.gather(guard.take_means()), 0).tolist(), strict=True
        ):
            record[name] = mean if math.isfinite(mean) else None
        record |= {"lr": lr, "skipped_steps": int(guard.skipped), "seconds": self.elapsed()}
        record |= self.monitor.take(step)
        if validating:
            start = time.perf_counter()
            with stopwatch.doing("validation"):
                record |= yield from self.validator.validate()
            record["validation_s"] = time.perf_counter() - start
        if self.log:
            self.writer.submit(partial(self.log.write, dict(record)))
            self.writer.submit(partial(self.trackers.log, scalars(record), step))
        return record

    def elapsed(self) -> float:
        now, seconds = time.monotonic(), self.monitor.stopwatch.seconds
        self.progress.seconds += now - self.clock
        self.clock = now
        own = {"steps": sum(seconds[name] for name in Monitor.STEP)}
        own |= {name: seconds[name] for name in ("validation", "saving")}
        self.progress.seconds_by_activity = {name: self.earlier_seconds[name] + own[name] for name in own}
        return self.progress.seconds

    def save(self) -> None:
        """Only the copy to the host's memory holds up the steps."""
        self.runtime.on_main(self.writer.wait)  # So that there is never more than one such copy.
        self.elapsed()
        tensors, record = self.learner.state()
        if self.runtime.is_main:
            tensors |= {f"best/{name}": tensor for name, tensor in self.validator.best_weights.items()}
            record |= {"step": self.progress.step, "progress": dataclasses.asdict(self.progress)}
            copies, wait_for_copies = checkpoint.copy_to_host(tensors)
            keep = self.config.train.keep_checkpoints
            self.writer.submit(wait_for_copies)
            self.writer.submit(
                partial(checkpoint.save, self.run.checkpoints, Checkpoint(copies, record), keep)
            )
        self.saved_at = time.monotonic()

    def finish(self) -> WithNotices[dict[str, Any]]:
        scored, progress = (yield from self.validator.finish()), self.progress
        outcome = facts.description(self.learner, self.plan, self.rehearsal.fallbacks) | {
            "steps": progress.step,
            "selected_step": progress.best_step or progress.step,
            "selected_by": self.plan.select,
            "skipped_steps": int(self.learner.guard.skipped),
            "seconds": self.elapsed(),
            "seconds_by_activity": progress.seconds_by_activity,
        }
        if progress.best_on_test is not None:
            note = (
                "The maximum over all validations, chosen on test itself: optimistic, not a held-out score."
            )
            outcome["best_on_test"] = {"accuracy": progress.best_on_test, "note": note}

        def write() -> dict[str, Any]:
            if "test" in scored and self.config.train.trackers:
                final = {
                    f"final_test_{name}": score
                    for name, score in headline_scores(scored["test"].scores()).items()
                }
                self.writer.submit(partial(self.trackers.log, final, progress.step))
            self.writer.wait()
            return results.write(self.run, self.config, self.pack, self.validator.model, scored, outcome)

        return self.runtime.on_main(write)

    def close(self) -> None:
        """However the run ends, what it has begun to write is written."""
        if self.profiler:
            self.profiler.close()
        self.writer.close(self.trackers.finish)
