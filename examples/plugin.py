"""A new stream, loss and augmentation. docs/extending.md explains each, and plugin.yaml picks them."""

import torch
from torch import nn
from torch.nn import functional as F

from hla_vit import register


@register("stream", "gem")
class GeneralisedMean(nn.Module):
    """Pools the map by a power mean, which lies between its average and its maximum."""

    # hla-vit supplies `channels` and `num_classes`. Every other argument is a setting.
    def __init__(self, channels: int, num_classes: int, power: float = 3.0):
        super().__init__()
        self.power = power
        self.head = nn.Linear(channels, num_classes)

    def forward(self, feature_map):
        powers = feature_map.float().clamp(min=1e-4) ** self.power
        features = powers.mean((2, 3)) ** (1 / self.power)
        return features, self.head(features)


@register("loss", "center")
class CenterLoss(nn.Module):
    """Cross-entropy, and a pull of one stream's features towards a learned centre for each class."""

    def __init__(self, classes: list[str], widths: dict[str, int], stream: str = "gem", pull: float = 0.1):
        super().__init__()
        self.stream, self.pull = stream, pull
        self.centers = nn.Parameter(torch.zeros(len(classes), widths[stream]))

    def forward(self, outputs, batch):
        shares = batch.targets["classes"]
        # A term named after a stream is weighted by that stream's λ. Each term is logged.
        terms = {name: F.cross_entropy(output.logits, shares) for name, output in outputs.items()}
        terms["center"] = self.pull * F.mse_loss(outputs[self.stream].features, shares @ self.centers)
        return terms


@register("augmentation", "face_mask")
class FaceMask(nn.Module):
    """Covers the mouth of some faces with a random colour."""

    draws = 4  # Random numbers for each image. They are the same on resuming, and on any number of ranks.

    def __init__(self, probability: float = 0.2, height: float = 0.35):
        super().__init__()
        self.probability, self.height = probability, height

    def forward(self, batch):
        chosen = batch.draws[:, 0, None, None, None] < self.probability
        colour = batch.draws[:, 1:, None, None]
        rows = torch.linspace(0, 1, batch.images.shape[2], device=batch.images.device)[:, None]
        return batch._replace(images=torch.where(chosen & (rows > 1 - self.height), colour, batch.images))
