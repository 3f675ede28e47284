"""What a config means for a given pack: the images, the number of steps, and the first weights."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from hla_vit import hub
from hla_vit.config import Config
from hla_vit.data.index import Pack, Split
from hla_vit.data.order import MixedOrder, SampleOrder
from hla_vit.data.views import JoinedSplit
from hla_vit.errors import UserError
from hla_vit.files import sha256_of
from hla_vit.model.network import HlaVit, build_pretrained
from hla_vit.model.pretrained import weights_file
from hla_vit.model.saved import TrainedModel, continue_from, load_model, load_trained_on
from hla_vit.model.trained_on import (
    TrainedOn,
    TrainingSet,
    is_trained_on_file,
    read_trained_on,
    write_trained_on,
)
from hla_vit.outputs import check_ours

ORIGIN_FILE = "origin.parquet"
_ALWAYS_ALLOWED_BATCH = 1024  # A tiny pack repeats its images to fill a preset's batch.


class Plan:
    def __init__(self, config: Config, pack: Pack) -> None:
        self.config, train = config, config.train
        if config.eval.best_on_test and not (config.eval.test and pack.count("test")):
            raise UserError("eval.best_on_test needs eval.test and a pack with a test split. Turn it off.")
        self.images = pack.split("train", "val") if train.include_val else pack.split("train")
        if config.model.has_affect and not self._has_affect(pack):
            raise UserError(
                f"model.predicts is {config.model.predicts}, but the data's train or val split has no "
                "valence and arousal. Pack a source that has them, or use --model.predicts classes."
            )
        if config.model.has_classes and any(
            len(each.classes) < 2 for each in getattr(pack, "members", [pack])
        ):
            raise UserError(
                "A pack here has no classes, only valence and arousal. Use --model.predicts affect."
            )
        if isinstance(self.images, JoinedSplit):
            parts = [member.split(*self.images.names) for member in self.images.pack.members]
            self.order: SampleOrder = MixedOrder(
                list(map(self._order_of, parts)), list(map(len, parts)), train.pack_weights
            )
        else:
            self.order = self._order_of(self.images)
        if train.batch_size > max(self.order.images, _ALWAYS_ALLOWED_BATCH):
            raise UserError(
                f"train.batch_size is {train.batch_size:,}, but there are only {self.order.images:,} "
                "training images. Use a smaller batch."
            )
        self.total_steps = train.max_steps or train.epochs * self.order.steps_per_epoch
        self.validate_every = config.eval.every or self.order.steps_per_epoch
        self.select: str = "last" if train.include_val else config.eval.select
        if self.select == "auto" and not config.model.has_classes:
            self.select = "ccc"
        elif self.select == "auto":
            self.select = "mean_class_accuracy" if self.order.balance else "accuracy"

    def _has_affect(self, pack: Pack) -> bool:
        values = self.images.affect, pack.split("val").affect
        return all(each is not None and np.isfinite(each).all(1).any() for each in values)

    def _order_of(self, images: Split) -> SampleOrder:
        train = self.config.train
        balance = images.pack.manifest["balance"] if train.balance == "auto" else train.balance
        return SampleOrder(images.labels, train.batch_size, self.config.seed, balance, train.subset)

    def model(self, network: HlaVit) -> TrainedModel:
        pack, (earlier, origin) = self.images.pack, self._origin
        if teacher := self.config.train.teacher:  # What a teacher has learned by heart, it passes on.
            earlier = earlier.joined(load_trained_on(teacher, hub.model_record(teacher)))
        trained_on = earlier.including(self.images, self.order.chosen)
        evaluation = self.config.eval
        return TrainedModel(
            network,
            pack.classes,
            pack.pixels,
            pack.manifest["framing"],
            pack.fingerprint,
            trained_on,
            origin,
            self.config.plugins,
            {name: evaluation.arguments_of(f"metrics.{name}") for name in evaluation.metrics},
        )

    @property
    def class_counts(self) -> list[int]:
        """How often the first epoch shows each class."""
        labels = self.images.labels[self.order.rows_of_epoch(0, self.order.images)]
        return np.bincount(labels, minlength=len(self.images.pack.classes)).tolist()

    def remember_origin(self) -> None:
        """Keeps what the first weights were, since they may be out of reach when the run resumes."""
        if not self.config.model.from_scratch:
            path = self.config.run_folder / ORIGIN_FILE
            check_ours([path], is_trained_on_file)
            write_trained_on(path, *self._origin)

    @cached_property
    def _origin(self) -> tuple[TrainedOn, dict[str, Any]]:
        """What the first weights were trained on, and their name, revision and hash."""
        model, run = self.config.model, self.config.run_folder
        if model.from_scratch:
            return TrainedOn(), {}
        name = model.init or model.weights
        origin = {"name": hub.shareable(name), "revision": None, "sha256": None}
        if any((run / "checkpoints").glob("*.safetensors")):
            # Resuming: the weights that go by this name today may be others than the run began with.
            try:
                return read_trained_on(run / ORIGIN_FILE)
            except (OSError, ValueError):
                return TrainedOn((TrainingSet(),) if model.init else ()), origin
        if model.init:
            record = hub.model_record(name)
            revision = hub.revision(name, hub.model_file(name, "config.json"))
            return load_trained_on(name, record), origin | {
                "revision": revision,
                "sha256": record["weights_sha256"],
            }
        path = weights_file(name)
        return TrainedOn(), origin | {"revision": hub.revision(name, path), "sha256": sha256_of(path)}


def first_network(config: Config, classes: list[str]) -> tuple[HlaVit, list[str]]:
    """The network before any step, and notes on where its weights came from."""
    torch.manual_seed(config.seed)
    if config.model.init:
        earlier = load_model(config.model.init)
        new = ", ".join(name for name in classes if name not in earlier.classes) or "none"
        note = f"Fine-tuning {config.model.init}. Classes that start from random rows: {new}."
        if config.model.has_affect and not earlier.network.config.has_affect:
            note += " So do valence and arousal."
        return continue_from(config.model, classes, earlier), [*filter(None, [earlier.unfinished]), note]
    network = build_pretrained(config.model, len(classes))
    if config.model.from_scratch:
        return network, ["The backbone starts from random weights (model.weights is none)."]
    layout = f" ({network.layout} layout)" if config.model.backbone == "ir50" else ""
    return network, [f"Every tensor of the backbone was loaded from {config.model.weights}{layout}."]
