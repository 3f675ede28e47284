"""The one training loop. `fit` yields events: a terminal prints them, a test collects them."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hla_vit import hardware
from hla_vit.config import Config
from hla_vit.data.augment import NOISE_WIDTH
from hla_vit.data.cache import open_pack
from hla_vit.data.index import Pack, Split
from hla_vit.data.loader import TrainingLoader
from hla_vit.errors import Diverged
from hla_vit.evaluation.scoring import Scored, predict_rows
from hla_vit.events import Event, Finished, Logged, Notice, Started, Stepped, Stopped
from hla_vit.files import read_json
from hla_vit.model.network import HlaVit
from hla_vit.model.pretrained import Weights, load_exactly
from hla_vit.training import batchnorm, checkpoint, optim, results
from hla_vit.training.checkpoint import Checkpoint
from hla_vit.training.failures import explained_failures
from hla_vit.training.learner import Learner
from hla_vit.training.plan import Plan, first_network
from hla_vit.training.run_folder import MetricsLog, RunFolder
from hla_vit.training.runtime import Runtime
from hla_vit.training.stopping import StopRequest


def fit(config: Config, stop_file: Path | None = None) -> Iterator[Event]:
    """Trains, resumes or recalls the run in `config.out`. Every rank calls this and gets the events."""
    with explained_failures(config), ExitStack() as held:
        runtime = Runtime(config.train)
        run = RunFolder(config.run_folder)
        if not config.data:
            from hla_vit.packing.drawn_faces import demo_pack

            yield Notice("No --data was given, so this run learns synthetic, drawn cartoon faces.")
        pack = open_pack(config.data or str(demo_pack(run.drawn_faces)))

        def claim() -> dict[str, Any] | None:
            held.enter_context(run.locked())
            run.check_continues(config, pack.fingerprint)
            run.stop.unlink(missing_ok=True)
            return read_json(run.result) if run.result.exists() else None

        if result := runtime.on_main(claim, starting=True):
            yield Notice(f"{run.path} is already finished. To train again, choose another --out.")
            yield Finished(result, run.path)
        else:
            stop = held.enter_context(
                StopRequest([run.stop, *filter(None, [stop_file])] if runtime.is_main else [])
            )
            latest, faults = runtime.on_main(lambda: checkpoint.choose(run.checkpoints), starting=True)
            yield from map(Notice, faults)
            trainer = Trainer(config, runtime, run, pack, checkpoint.load(latest) if latest else None)
            yield from trainer.train(stop)
        runtime.close()


@dataclass
class Progress:
    """What a checkpoint holds besides the learner."""

    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_score: float = -1.0
    best_on_test: float | None = None


@dataclass
class _Window:
    """Time spent on steps since the last log line, without validation and saves."""

    first_step: int
    busy_s: float = 0.0
    waiting_s: float = 0.0


class Trainer:
    def __init__(
        self, config: Config, runtime: Runtime, run: RunFolder, pack: Pack, resumed: Checkpoint | None
    ) -> None:
        self.config, self.runtime, self.run, self.pack = config, runtime, run, pack
        self.plan = plan = Plan(config, pack)
        self.progress = Progress(**resumed.record["progress"]) if resumed else Progress()
        self.best_weights: Weights = resumed.group("best") if resumed else {}
        self.notes: list[str] = []
        if resumed:
            self.network = HlaVit(config.model, len(pack.classes), resumed.record["layout"])
            load_exactly(self.network, resumed.group("model"), "The checkpoint")
        else:
            self.network, self.notes = first_network(config, pack.classes)
        self.model = plan.model(self.network)
        if runtime.precision != "fp32" and hardware.resolve_precision("auto", runtime.device) == "fp32":
            self.notes.append(
                f"This device only emulates {runtime.precision}, many times slower than fp32. "
                "Without --train.precision or a launcher's mixed precision, fp32 is used."
            )
        runtime.gather(None, starting=True)  # Until every rank has its data and weights.
        self.learner = Learner(config, runtime, self.network, plan.total_steps, resumed)
        runtime.on_main(lambda: run.begin(config, pack.fingerprint))
        self.loader = TrainingLoader(
            plan.images,
            plan.order,
            NOISE_WIDTH + self.network.noise_width,
            runtime.device,
            config.train.soft_labels,
            config.train.label_smoothing,
            runtime.rank,
            runtime.world_size,
        )
        self.val = None if config.train.include_val else pack.split("val")
        self.log = MetricsLog(run, self.progress.step) if runtime.is_main else None
        self.saved_at = self.clock = time.monotonic()

    def train(self, stop: StopRequest) -> Iterator[Event]:
        train, plan, progress = self.config.train, self.plan, self.progress
        yield from map(Notice, self.notes)
        yield Started(self.description(), progress.step, plan.total_steps)
        window, mark, saved_step = _Window(progress.step), time.perf_counter(), progress.step
        for batch in self.loader.batches(range(progress.step, plan.total_steps)):
            window.waiting_s += time.perf_counter() - mark
            rate = optim.learning_rate(train, progress.step, plan.total_steps, plan.order.steps_per_epoch)
            self.learner.step(batch, rate)
            progress.step += 1
            last = progress.step == plan.total_steps
            overdue = (
                self.runtime.is_main and time.monotonic() - self.saved_at > 60 * train.checkpoint_minutes
            )
            stopping, overdue = self.runtime.any_rank([stop.poll(), overdue])
            # With several ranks the vote is a step old, and may predate the last save.
            overdue &= self.runtime.world_size == 1 or progress.step > saved_step + 1
            validating = last or progress.step % plan.validate_every == 0
            logging = validating or progress.step % train.log_every == 0
            saving = last or stopping or overdue or progress.step % (train.checkpoint_every or np.inf) == 0
            if logging or saving:
                self.learner.guard.check(progress.step, last)
            window.busy_s += time.perf_counter() - mark
            if logging:
                record = self.measure(window, rate) | (self.validate() if validating else {})
                if self.log:
                    self.log.write(record)
                window = _Window(progress.step)
            if saving:
                self.save()
                saved_step = progress.step
            yield Logged(record) if logging else Stepped(progress.step)
            if stopping and not last:
                self.runtime.on_main(lambda: self.run.stop.unlink(missing_ok=True))
                yield Stopped(progress.step)
                return
            mark = time.perf_counter()
        yield Finished(self.finish(), self.run.path)

    def measure(self, window: _Window, rate: float) -> dict[str, Any]:
        step, guard = self.progress.step, self.learner.guard
        losses = [loss for loss in self.runtime.gather(guard.take_mean_loss()) if loss is not None]
        return {
            "step": step,
            "epoch": step / self.plan.order.steps_per_epoch,
            "loss": sum(losses) / len(losses) if losses else None,
            "lr": rate,
            "images_per_s": (step - window.first_step) * self.config.train.batch_size / window.busy_s,
            "data_wait": window.waiting_s / window.busy_s,
            "skipped_steps": int(guard.skipped),
            "seconds": self.elapsed(),
        }

    def elapsed(self) -> float:
        now = time.monotonic()
        self.progress.seconds += now - self.clock
        self.clock = now
        return self.progress.seconds

    def score(self, split: Split) -> Scored:
        """Each rank takes its own rows, so every image counts once whatever the number of ranks."""
        runtime = self.runtime
        rows = np.array_split(np.arange(len(split)), runtime.world_size)[runtime.rank]
        model = self.model
        self.network.eval()
        with torch.compiler.set_stance("force_eager") if self.learner.compiled else ExitStack():
            logits = predict_rows(model, split, rows, runtime.precision, max(32, runtime.micro_batch))
        batchnorm.start_training(self.network, self.learner.batch_norm)
        logits = np.concatenate(runtime.gather(logits), 1)
        if not np.isfinite(logits).all():
            raise Diverged(
                f"At step {self.progress.step} the network's outputs on {split.names[0]} are not finite. "
                "The learning rate is probably too high: lower --train.lr or set --train.clip_norm."
            )
        return Scored(model, split, np.arange(len(split)), logits)

    def validate(self) -> dict[str, float]:
        progress, record = self.progress, {}
        self.learner.align_statistics()
        if self.val:
            scores = self.score(self.val).scores()
            record = {f"val_{name}": scores[name] for name in ("accuracy", "mean_class_accuracy", "loss")}
            if self.plan.select != "last" and scores[self.plan.select] >= progress.best_score:
                progress.best_step, progress.best_score = progress.step, scores[self.plan.select]
                self.best_weights = self.learner.weights()
        if self.config.eval.best_on_test:
            record["test_accuracy"] = self.score(self.pack.split("test")).scores()["accuracy"]
            progress.best_on_test = max(progress.best_on_test or 0, record["test_accuracy"])
        return record

    def save(self) -> None:
        self.elapsed()
        tensors, record = self.learner.state()
        tensors |= {f"best/{name}": tensor for name, tensor in self.best_weights.items()}
        record |= {"step": self.progress.step, "progress": dataclasses.asdict(self.progress)}
        keep = self.config.train.keep_checkpoints
        self.runtime.on_main(lambda: checkpoint.save(self.run.checkpoints, Checkpoint(tensors, record), keep))
        self.saved_at = time.monotonic()

    def finish(self) -> dict[str, Any]:
        self.learner.align_statistics()
        if self.best_weights:
            self.network.load_state_dict(self.best_weights)
        scored = {"val": self.score(self.val)} if self.val else {}
        if self.config.eval.test and self.pack.count("test"):
            scored["test"] = self.score(self.pack.split("test"))
        facts = self.description() | {
            "steps": self.progress.step,
            "selected_step": self.progress.best_step or self.progress.step,
            "selected_by": self.plan.select,
            "skipped_steps": int(self.learner.guard.skipped),
            "seconds": self.elapsed(),
        }
        if self.progress.best_on_test is not None:
            note = (
                "The maximum over all validations, chosen on test itself: optimistic, not a held-out score."
            )
            facts["best_on_test"] = {"accuracy": self.progress.best_on_test, "note": note}
        return self.runtime.on_main(
            lambda: results.write(self.run, self.config, self.pack, self.model, scored, facts)
        )

    def description(self) -> dict[str, Any]:
        runtime, stage = self.runtime, self.config.train.zero_stage
        return {
            "preset": self.config.preset,
            "parameters": sum(parameter.numel() for parameter in self.network.parameters()),
            "training_images": self.plan.order.images,
            "balanced": self.plan.order.balance,
            "device": hardware.describe(runtime.device),
            "world_size": runtime.world_size,
            "parallelism": f"ZeRO-{stage}" if stage else "DDP" if runtime.world_size > 1 else "none",
            "precision": runtime.precision,
            "batch_norm": self.learner.batch_norm,
            "compiled": self.learner.compiled,
        }
