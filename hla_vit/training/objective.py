"""From an augmented batch to its loss, in named terms."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from hla_vit import hardware, registry
from hla_vit.config import Config
from hla_vit.data.augment import Augmenter
from hla_vit.data.batch import Batch, split_draws
from hla_vit.errors import UserError, some
from hla_vit.model.network import HlaVit, Output
from hla_vit.training.losses import AffectError, Distillation


@torch.no_grad()
def example_pass(network: HlaVit) -> tuple[dict[str, Output], float]:
    """The outputs for two grey images, and the FLOPs of one image's forward pass. Leaves eval mode on."""
    size = network.config.image_size
    images = torch.full((2, 3, size, size), 0.5, device=network.mean.device)
    # The counter does not know the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        outputs = network.eval()(images)
    return outputs, counter.get_total_flops() / len(images)


def training_flop(network: HlaVit) -> float:
    """Of one image, forward and backward, with none of the arithmetic that `speed` saves."""
    return 3 * example_pass(network)[1]


class Objective(nn.Module):
    """Everything that has a part in the loss: the augmentations, the network and the loss itself."""

    term_weights: Tensor

    def __init__(
        self, config: Config, network: HlaVit, classes: list[str], class_counts: list[int], precision: str
    ) -> None:
        super().__init__()
        train = config.train
        self.network, self.precision = network, precision
        outputs, forward_flop = example_pass(network)
        self.flop = 3 * forward_flop
        self.augmenter = Augmenter(config.augment, config.model.image_size, classes)
        widths = {name: output.features.shape[1] for name, output in outputs.items()}
        supplied = {"classes": classes, "class_counts": class_counts, "widths": widths}
        if config.model.has_classes or registry.plugin_of("loss", train.loss):
            self.loss = registry.build("loss", train.loss, train.arguments_of("loss"), **supplied)
        else:
            self.loss = AffectError()
        # Further losses, each with a term for each stream, and their weights.
        self.further, further_weights = (
            nn.ModuleDict(),
            {"teacher": train.teacher_weight, "affect": train.affect_weight},
        )
        if train.teacher:
            self.further["teacher"] = Distillation(train.teacher_temperature)
        if config.model.predicts == "both":
            self.further["affect"] = AffectError()
        parts = dict(self.augmenter.steps.items()) | network.parts() | {"loss": self.loss}
        self.draw_widths: dict[str, int] = {name: getattr(part, "draws", 0) for name, part in parts.items()}

        stream_weights = config.model.stream_weights()
        teacher_weight = train.teacher_weight if train.teacher else 0
        self.loss_terms = self._term_names(train.loss, outputs)
        weights = {name: stream_weights.get(name, 1) * (1 - teacher_weight) for name in self.loss_terms}
        for kind in self.further:
            weights |= {
                f"{name}_{kind}": weight * further_weights[kind] for name, weight in stream_weights.items()
            }
        self.terms = list(weights)
        self.register_buffer("term_weights", torch.tensor(list(weights.values())).float(), persistent=False)

    @torch.no_grad()
    def _term_names(self, name: str, outputs: dict[str, Output]) -> list[str]:
        size, classes = self.network.config.image_size, self.network.num_classes
        batch = Batch(
            torch.zeros(2, 3, size, size),
            {"classes": torch.eye(classes)[[0, -1]], "affect": torch.zeros(2, 2)},
            {"classes": torch.ones(2), "affect": torch.ones(2)},
            torch.zeros(2, self.draw_widths["loss"]),
        )
        device = self.network.mean.device
        # A copy, since a loss may keep statistics.
        terms = copy.deepcopy(self.loss).to(device)(outputs, batch.map(lambda tensor: tensor.to(device)))
        if not isinstance(terms, dict) or not terms:
            raise UserError(
                f"The loss '{name}' must return a dict of named terms. Correct its forward method."
            )
        return list(terms)

    def augment(self, batch: Batch) -> Batch:
        return self.augmenter(batch, split_draws(batch.draws, self.draw_widths))

    def forward(self, batch: Batch, cut: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The loss, then each term's mean. `cut` may divide the backward pass at the backbone's map."""
        draws = split_draws(batch.draws, self.draw_widths)
        with hardware.autocast(batch.images.device, self.precision):
            feature_map = self.network.feature_map(batch.images, draws)
            outputs = self.network.classify(cut(feature_map) if cut else feature_map, draws)
        named = self.loss(outputs, batch._replace(draws=draws["loss"]))
        if named.keys() != set(self.loss_terms):
            raise UserError(
                f"The loss gave the terms {some(named, 9)}, but at first {some(self.loss_terms, 9)}. "
                "Return every term in every step, as zero where it does not apply."
            )
        terms = [named[name] for name in self.loss_terms]
        for loss in self.further.values():
            terms += loss(outputs, batch).values()
        means = torch.stack([term.mean() for term in terms])
        total = (self.term_weights * means).sum()
        # An infinite loss can have finite gradients. This spoils them, so all ranks skip the step.
        return torch.cat([(total * torch.where(total.isfinite(), 1.0, torch.nan))[None], means.detach()])

    def learning(self) -> dict[str, Any]:
        """The parameters that are trained, by the names that a checkpoint gives them."""
        named = (*self.network.named_parameters(), *self.loss.named_parameters("loss"))
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def statistics(self) -> list[Tensor]:
        """What forward passes change, such as BatchNorm's running means."""
        buffers = self.state_dict(keep_vars=True).values()
        return [
            each for each in buffers if not isinstance(each, nn.Parameter) and each.dtype == torch.float32
        ]
