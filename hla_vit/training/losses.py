"""Our losses. A loss takes the streams' outputs and the batch, and gives named terms.

A term that is named after a stream is weighted by that stream's λ. Every other term counts once.
"""

from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hla_vit.config.settings import AT_LEAST_0
from hla_vit.data.batch import Batch
from hla_vit.errors import UserError, some
from hla_vit.model.network import Output
from hla_vit.packing.labels import canonical
from hla_vit.registry import register

Outputs = dict[str, Output]
ClassWeights = Literal["balanced"] | dict[str, float] | None


@register("loss", "cross_entropy")
class CrossEntropy(nn.Module):
    """Equations 6 and 7, for targets that are distributions over the classes."""

    class_weights: Tensor

    def __init__(
        self, classes: list[str], class_counts: list[float], class_weights: ClassWeights = None
    ) -> None:
        super().__init__()
        weights = torch.tensor(_weights_of(classes, class_counts, class_weights))
        self.register_buffer("class_weights", weights, persistent=False)

    def of_each_class(self, log_probabilities: Tensor) -> Tensor:
        return -log_probabilities

    def forward(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        targets = batch.targets["classes"] * self.class_weights * batch.known["classes"][:, None]
        return {
            name: (self.of_each_class(output.logits.log_softmax(-1)) * targets).sum(-1)
            for name, output in outputs.items()
        }


def _weights_of(classes: list[str], counts: list[float], asked: ClassWeights) -> list[float]:
    if asked == "balanced":  # As in scikit-learn: all classes weigh the same in total.
        return [sum(counts) / len(counts) / count if count else 0.0 for count in counts]
    by_name = {canonical(name): weight for name, weight in asked.items()} if isinstance(asked, dict) else {}
    if wrong := [name for name, weight in by_name.items() if name not in classes or not weight >= 0]:
        raise UserError(
            f"train.loss.class_weights is wrong for {some(wrong)}. Give weights of 0 or more to any of "
            f"{some(classes, 10)}."
        )
    return [by_name.get(name, 1.0) for name in classes]


@register("loss", "focal")
class Focal(CrossEntropy):
    """Lin et al. (2017): an image counts for less the surer the network already is of its class."""

    def __init__(
        self,
        classes: list[str],
        class_counts: list[float],
        class_weights: ClassWeights = None,
        gamma: Annotated[float, AT_LEAST_0] = 2.0,
    ) -> None:
        super().__init__(classes, class_counts, class_weights)
        self.gamma = gamma

    def of_each_class(self, log_probabilities: Tensor) -> Tensor:
        # At exactly 0, a power below 1 would have no finite gradient.
        doubt = (1 - log_probabilities.exp()).clamp(min=1e-12)
        return -(doubt**self.gamma) * log_probabilities


class Distillation(nn.Module):
    """Hinton et al. (2015): each stream's divergence from the target `teacher`, which holds logits."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        teacher = (batch.targets["teacher"] / self.temperature).log_softmax(-1)
        terms = {}
        for name, output in outputs.items():
            student = (output.logits / self.temperature).log_softmax(-1)
            divergence = F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)
            terms[name] = self.temperature**2 * divergence
        return terms


class AffectError(nn.Module):
    """Squared error in valence and arousal. Unlike CCC, it is the same however the ranks divide a batch."""

    def forward(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        target, known = batch.targets["affect"], batch.known["affect"]
        return {
            name: (output.affect - target).square().sum(-1) * known
            for name, output in outputs.items()
            if output.affect is not None
        }
