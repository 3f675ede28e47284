"""What augmentations and losses are given."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """Every tensor has a row for each image."""

    images: Tensor
    """As read, bytes as (image, row, column, channel). Parts see RGB in [0, 1], channels first."""
    targets: dict[str, Tensor]
    """By name. `classes` holds each class's share of an image, and `affect` its valence and arousal."""
    known: dict[str, Tensor]
    """For each target, 1 where an image has it and 0 where it is missing."""
    draws: Tensor
    """Uniform random numbers in [0, 1). A part sees as many columns as its attribute `draws` asks for."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        targets, known = ({name: change(value) for name, value in group.items()} for group in self[1:3])
        return Batch(change(self.images), targets, known, change(self.draws))

    def tensors(self) -> list[Tensor]:
        return [self.images, *self.targets.values(), *self.known.values(), self.draws]

    def rows(self, start: int, count: int) -> "Batch":
        return self.map(lambda tensor: tensor[start : start + count])

    def partners(self) -> "Batch":
        """For mixing: each image's neighbour in the shuffled global batch, at any number of ranks."""
        return self.map(lambda tensor: tensor.unflatten(0, (-1, 2)).flip(1).flatten(0, 1))


def split_draws(draws: Tensor, widths: Mapping[str, int]) -> dict[str, Tensor]:
    """Each user's own columns."""
    return dict(zip(widths, draws.split(list(widths.values()), 1), strict=True))
