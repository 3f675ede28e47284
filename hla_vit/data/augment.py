"""Random changes to a whole batch on the device, each image's decided by its own draws."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from hla_vit import registry
from hla_vit.config import AugmentConfig
from hla_vit.data.batch import Batch
from hla_vit.data.transforms import cover, inside, resize, unit_range, warp
from hla_vit.errors import UserError
from hla_vit.registry import register

_ERASED_AREA, _ERASED_ASPECT = (0.02, 0.1), 3.3
_LUMINANCE = (0.2989, 0.587, 0.114)
_QUANTILES = 4096


def _per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]


@register("augmentation", "flip")
class Flip(nn.Module):
    draws = 1

    def forward(self, batch: Batch) -> Batch:
        mirrored = _per_image(batch.draws[:, 0] < 0.5)
        return batch._replace(images=torch.where(mirrored, batch.images.flip(3), batch.images))


@register("augmentation", "warp")
class Warp(nn.Module):
    """Rotates, zooms and shifts, and brings the images to the network's size in the same sampling."""

    draws = 4

    def __init__(self, size: int, rotate: float = 0.0, zoom: float = 0.0, shift: float = 0.0) -> None:
        super().__init__()
        self.size, self.rotate, self.zoom, self.shift = size, rotate, zoom, shift

    def forward(self, batch: Batch) -> Batch:
        if not (self.rotate or self.zoom or self.shift):
            return batch._replace(images=resize(batch.images, self.size))
        angle, zoom, right, down = (2 * batch.draws - 1).unbind(1)
        angle, scale = angle * math.radians(self.rotate), 1 + zoom * self.zoom
        return batch._replace(
            images=warp(batch.images, self.size, angle, scale, right * self.shift, down * self.shift)
        )


@register("augmentation", "colour")
class ColourJitter(nn.Module):
    """Brightness, contrast and saturation as torchvision defines them, with factors for each image."""

    draws = 3

    def __init__(self, strength: float = 0.4) -> None:
        super().__init__()
        self.strength = strength

    def forward(self, batch: Batch) -> Batch:
        factors = 1 + self.strength * (2 * batch.draws - 1)
        brightness, contrast, saturation = map(_per_image, factors.unbind(1))
        images = (batch.images * brightness).clamp(0, 1)
        images = torch.lerp(_grey(images).mean((1, 2, 3), keepdim=True), images, contrast).clamp(0, 1)
        return batch._replace(images=torch.lerp(_grey(images), images, saturation).clamp(0, 1))


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = (
        weight * channel for weight, channel in zip(_LUMINANCE, images.split(1, 1), strict=True)
    )
    return red + green + blue


@register("augmentation", "erase")
class Erase(nn.Module):
    draws = 5

    def __init__(self, probability: float = 0.5) -> None:
        super().__init__()
        self.probability = probability

    def forward(self, batch: Batch) -> Batch:
        chosen, area, aspect, left, top = batch.draws.unbind(1)
        smallest, largest = _ERASED_AREA
        area = (smallest + area * (largest - smallest)) * (chosen < self.probability)
        aspect = ((2 * aspect - 1) * math.log(_ERASED_ASPECT)).exp()
        width, height = (area * aspect).sqrt(), (area / aspect).sqrt()
        return batch._replace(
            images=cover(batch.images, left * (1 - width), top * (1 - height), width, height)
        )


@register("augmentation", "mix")
class Mix(nn.Module):
    """Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), with a ratio for each image."""

    draws = 4
    quantiles: Tensor

    def __init__(self, mixup: float = 0.0, cutmix: float = 0.0) -> None:
        from scipy.special import betaincinv

        super().__init__()
        self.cutmix_probability = 0.5 if mixup and cutmix else float(cutmix > 0)
        # A uniform draw picks one of the Beta distribution's quantiles, since torch cannot invert it.
        levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        quantiles = np.stack([betaincinv(alpha or 1, alpha or 1, levels) for alpha in (mixup, cutmix)])
        self.register_buffer("quantiles", torch.from_numpy(quantiles).float(), persistent=False)

    def forward(self, batch: Batch) -> Batch:
        method, level, x, y = batch.draws.unbind(1)
        cutting = method < self.cutmix_probability
        blended, area = self.quantiles[:, (level * _QUANTILES).long()].unbind(0)
        side = area.sqrt()
        box = inside(batch.images.shape[-1], x - side / 2, y - side / 2, side, side)
        foreign = torch.where(_per_image(cutting), box.float(), _per_image(blended))
        # Counted, because a box may reach past the edge.
        ratio, partners = foreign.mean((1, 2, 3)), batch.partners()
        return batch._replace(
            images=torch.lerp(batch.images, partners.images, foreign),
            targets={
                name: torch.lerp(own, partners.targets[name], ratio[:, None])
                for name, own in batch.targets.items()
            },
            known={name: own * partners.known[name] for name, own in batch.known.items()},
        )


class Augmenter(nn.Module):
    """From a batch as it was read to the network's input."""

    def __init__(self, config: AugmentConfig, size: int, classes: list[str]) -> None:
        super().__init__()
        if ours := [name for name in config.extra if not registry.plugin_of("augmentation", name)]:
            raise UserError(f"'{ours[0]}' has augment.* settings of its own. Remove it from augment.extra.")
        self.extra = config.extra
        plan = [
            ("flip", config.flip, {}),
            ("warp", True, {"rotate": config.rotate, "zoom": config.zoom, "shift": config.shift}),
            ("colour", config.colour, {"strength": config.colour}),
            ("erase", config.erase, {"probability": config.erase}),
            *((name, True, config.arguments_of(f"extra.{name}")) for name in config.extra),
            ("mix", config.mixup or config.cutmix, {"mixup": config.mixup, "cutmix": config.cutmix}),
        ]
        self.steps = nn.ModuleDict(
            {
                f"augmentation {name}": registry.build(
                    "augmentation", name, arguments, size=size, classes=classes
                )
                for name, is_on, arguments in plan
                if is_on
            }
        )

    @torch.no_grad()
    def forward(self, batch: Batch, draws: Mapping[str, Tensor]) -> Batch:
        changed = batch._replace(images=unit_range(batch.images))
        for name, step in self.steps.items():
            # Only a plug-in gets three channels. Ours are faster on a grey pack's one.
            if name.removeprefix("augmentation ") in self.extra:
                changed = changed._replace(images=changed.images.expand(-1, 3, -1, -1).contiguous())
            changed = step(changed._replace(draws=draws[name]))
        return changed._replace(images=changed.images.expand(-1, 3, -1, -1), draws=batch.draws)
