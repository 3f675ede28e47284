"""From stored bytes to network input, for a whole batch on the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from hla_vit.config import AugmentConfig

NOISE_WIDTH = 10
_ERASED_AREA, _ERASED_ASPECT = (0.02, 0.1), 3.3


def _unit_range(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).float() / 255


def _resize(images: Tensor, size: int) -> Tensor:
    if images.shape[-1] == size:
        return images
    return F.interpolate(images, (size, size), mode="bilinear", antialias=images.shape[-1] > size)


def prepare(pixels: Tensor, size: int) -> Tensor:
    """Bytes as (image, row, column, channel) to RGB in [0, 1] as (image, channel, row, column)."""
    return _resize(_unit_range(pixels), size).expand(-1, 3, -1, -1)


def warp(images: Tensor, size: int, angle: Tensor, scale: Tensor, right: Tensor, down: Tensor) -> Tensor:
    """Rotates, zooms, shifts and resizes each image in one sampling."""
    if images.shape[-1] > size:
        images = _resize(images, size)
    across = (torch.arange(size, device=images.device) * 2 + 1) / size - 1
    x, y = across[None, None, :], across[None, :, None]
    cos, sin, right, down = (
        part[:, None, None] for part in (scale * angle.cos(), scale * angle.sin(), right, down)
    )
    # Written out: affine_grid is a matrix product, which autocast would round.
    grid = torch.stack([cos * x - sin * y + 2 * right, sin * x + cos * y + 2 * down], -1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def cover(images: Tensor, left: Tensor, top: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """Greys a rectangle of each image, given in fractions of the side."""
    centres = (torch.arange(images.shape[-1], device=images.device) + 0.5) / images.shape[-1]
    columns = (centres >= left[:, None]) & (centres < (left + width)[:, None])
    rows = (centres >= top[:, None]) & (centres < (top + height)[:, None])
    return torch.where(rows[:, None, :, None] & columns[:, None, None, :], 0.5, images)


def augment(pixels: Tensor, noise: Tensor, size: int, config: AugmentConfig) -> Tensor:
    """Like `prepare`, with each image's changes decided by its own row of uniform draws."""
    flip, angle, zoom, right, down, erase, area, aspect, left, top = noise[:, :NOISE_WIDTH].unbind(1)
    if config.flip:
        pixels = torch.where(flip[:, None, None, None] < 0.5, pixels.flip(2), pixels)
    images = _unit_range(pixels)
    if config.rotate or config.zoom or config.shift:
        angle, zoom, right, down = (2 * draw - 1 for draw in (angle, zoom, right, down))
        angle, scale = angle * math.radians(config.rotate), 1 + zoom * config.zoom
        images = warp(images, size, angle, scale, right * config.shift, down * config.shift)
    else:
        images = _resize(images, size)
    if config.erase:
        area = (_ERASED_AREA[0] + area * (_ERASED_AREA[1] - _ERASED_AREA[0])) * (erase < config.erase)
        aspect = ((2 * aspect - 1) * math.log(_ERASED_ASPECT)).exp()
        width, height = (area * aspect).sqrt(), (area / aspect).sqrt()
        images = cover(images, left * (1 - width), top * (1 - height), width, height)
    return images.expand(-1, 3, -1, -1)
