"""What a config means for a given pack: the images, the number of steps, and the first weights."""

import torch

from hla_vit.config import Config
from hla_vit.data.index import Pack
from hla_vit.data.order import SampleOrder
from hla_vit.errors import UserError
from hla_vit.model.network import HlaVit, build_pretrained
from hla_vit.model.saved import TrainedModel, continue_from, load_model


class Plan:
    def __init__(self, config: Config, pack: Pack) -> None:
        train = config.train
        if config.eval.best_on_test and not (config.eval.test and pack.count("test")):
            raise UserError("eval.best_on_test needs eval.test and a pack with a test split. Turn it off.")
        self.images = pack.split("train", "val") if train.include_val else pack.split("train")
        balance = pack.manifest["balance"] if train.balance == "auto" else train.balance
        self.order = SampleOrder(self.images.labels, train.batch_size, config.seed, balance, train.subset)
        self.total_steps = train.max_steps or train.epochs * self.order.steps_per_epoch
        self.validate_every = config.eval.every or self.order.steps_per_epoch
        self.select: str = "last" if train.include_val else config.eval.select
        if self.select == "auto":
            self.select = "mean_class_accuracy" if balance else "accuracy"

    def model(self, network: HlaVit) -> TrainedModel:
        pack = self.images.pack
        return TrainedModel(network, pack.classes, pack.pixels, pack.manifest["framing"], pack.fingerprint)


def first_network(config: Config, classes: list[str]) -> tuple[HlaVit, list[str]]:
    """The network before any step, and notes on where its weights came from."""
    torch.manual_seed(config.seed)
    if config.model.init:
        earlier = load_model(config.model.init)
        new = ", ".join(name for name in classes if name not in earlier.classes) or "none"
        note = f"Fine-tuning {config.model.init}. Classes that start from random rows: {new}."
        return continue_from(config.model, classes, earlier), [note]
    network = build_pretrained(config.model, len(classes))
    if config.model.from_scratch:
        return network, ["The backbone starts from random weights (model.weights is none)."]
    layout = f" ({network.layout} layout)" if config.model.backbone == "ir50" else ""
    return network, [f"Every tensor of the backbone was loaded from {config.model.weights}{layout}."]
