"""Scores the network on val, keeps the weights that scored best, and scores those at the end."""

import time
from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hla_vit import hardware
from hla_vit.data.index import Split
from hla_vit.errors import Diverged
from hla_vit.evaluation.scoring import Scored, predict_rows
from hla_vit.events import Notice
from hla_vit.model.pretrained import Weights
from hla_vit.training import batchnorm
from hla_vit.training.learner import Learner
from hla_vit.training.plan import Plan

type WithNotices[Result] = Generator[Notice, None, Result]
_BATCHES_AT_ONCE = {"cpu": 4, "cuda": 64}
_SILENCE_S = 20


@dataclass
class Progress:
    """What a checkpoint holds besides the learner."""

    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_score: float = -1.0
    best_on_test: float | None = None
    validations_without_gain: int = 0
    seconds_by_activity: dict[str, float] = field(default_factory=dict)


class Validator:
    def __init__(self, learner: Learner, plan: Plan, progress: Progress, best_weights: Weights) -> None:
        self.learner, self.plan, self.progress = learner, plan, progress
        self.config, self.runtime, self.pack = plan.config, learner.runtime, plan.images.pack
        self.model = plan.model(learner.scored_network)
        self.val = None if self.config.train.include_val else self.pack.split("val")
        self.test = self.pack.split("test") if self.config.eval.test and self.pack.count("test") else None
        # They stay on the device, where copying them does not make the host wait.
        self.best_weights = {
            name: tensor.to(self.runtime.device, copy=True) for name, tensor in best_weights.items()
        }
        self._of_kept_weights: dict[str, Scored] = {}

    @property
    def is_out_of_patience(self) -> bool:
        patience = self.config.train.patience
        return patience is not None and self.progress.validations_without_gain >= patience

    def validate(self) -> WithNotices[dict[str, float]]:
        """Returns the scores for the log."""
        progress, select, record, scored = self.progress, self.plan.select, {}, {}
        self.learner.align_statistics()
        keeping = select == "last"
        if self.val:
            scored["val"] = yield from self._score(self.val)
            scores = headline_scores(scored["val"].scores())
            record = {f"val_{name}": score for name, score in scores.items()}
            keeping = keeping or self._keep_if_best(scores[select])
        if self.test and self.config.eval.best_on_test:
            scored["test"] = yield from self._score(self.test)
            record["test_accuracy"] = scored["test"].scores()["accuracy"]
            progress.best_on_test = max(progress.best_on_test or 0, record["test_accuracy"])
        if keeping:
            self._of_kept_weights = scored
        return record

    def _keep_if_best(self, score: float) -> bool:
        """A tie goes to the later weights, but is no gain."""
        progress = self.progress
        best = -np.inf if progress.best_step is None else progress.best_score
        progress.validations_without_gain = 0 if score > best else progress.validations_without_gain + 1
        if not score >= best:
            return False
        progress.best_step, progress.best_score = progress.step, score
        weights = self.model.network.state_dict()
        if self.best_weights:
            torch._foreach_copy_([self.best_weights[name] for name in weights], list(weights.values()))
        else:
            self.best_weights = {name: tensor.clone() for name, tensor in weights.items()}
        return True

    def finish(self) -> WithNotices[dict[str, Scored]]:
        """Gives the model its kept weights, and scores those on what they have not been scored on."""
        self.learner.align_statistics()
        if self.best_weights:
            self.model.network.load_state_dict(self.best_weights)
        scored = {}
        for name, split in (("val", self.val), ("test", self.test)):
            if split:
                scored[name] = self._of_kept_weights.get(name) or (yield from self._score(split))
        return scored

    def _score(self, split: Split) -> WithNotices[Scored]:
        """Each rank takes its own rows, so every image counts once whatever the number of ranks."""
        runtime, learner = self.runtime, self.learner
        rows = np.array_split(np.arange(len(split)), runtime.world_size)[runtime.rank]
        batch_size = max(hardware.inference_batch(runtime.device), runtime.micro_batch)
        at_once = batch_size * _BATCHES_AT_ONCE[runtime.device.type]
        parts, heard = [], time.monotonic()
        self.model.network.eval()
        for start in range(0, max(1, len(rows)), at_once):
            if time.monotonic() > heard + _SILENCE_S:
                heard = time.monotonic()
                yield Notice(f"Scoring {split.names[0]}: {start / len(rows):.0%} of {len(split):,} images.")
            # Compiling for eval mode and each batch size would take longer than all validations together.
            with torch.compiler.set_stance("force_eager") if learner.compiled else nullcontext():
                parts.append(
                    predict_rows(
                        self.model, split, rows[start : start + at_once], runtime.precision, batch_size
                    )
                )
        batchnorm.start_training(learner.objective, learner.batch_norm)
        logits = np.concatenate(runtime.gather(np.concatenate(parts, 1)), 1)
        if not np.isfinite(logits).all():
            raise Diverged(
                f"At step {self.progress.step} the network's outputs on {split.names[0]} are not finite. "
                "The learning rate is probably too high: lower --train.lr or set --train.clip_norm."
            )
        return Scored(self.model, split, np.arange(len(split)), logits)


def headline_scores(scores: dict[str, Any]) -> dict[str, float]:
    flat: dict[str, float] = {
        name: scores[name]
        for name in ("accuracy", "mean_class_accuracy", "loss", "vote_loss")
        if name in scores
    }
    flat |= scores.get("metrics", {})
    if (affect := scores.get("affect")) and affect["count"]:
        flat["ccc"] = affect["ccc"]
        flat |= {f"{axis}_rmse": affect[axis]["rmse"] for axis in ("valence", "arousal")}
    for pack, own in scores.get("by_pack", {}).items():
        flat |= {f"{name}/{pack}": score for name, score in headline_scores(own).items()}
    return flat
