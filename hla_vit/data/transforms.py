"""From stored bytes to network input, for a whole batch on the device."""

import torch
from torch import Tensor
from torch.nn import functional as F


def unit_range(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).float() / 255


def resize(images: Tensor, size: int) -> Tensor:
    if images.shape[-1] == size:
        return images
    return F.interpolate(images, (size, size), mode="bilinear", antialias=images.shape[-1] > size)


def prepare(pixels: Tensor, size: int) -> Tensor:
    """Bytes as (image, row, column, channel) to RGB in [0, 1] as (image, channel, row, column)."""
    return resize(unit_range(pixels), size).expand(-1, 3, -1, -1)


def warp(images: Tensor, size: int, angle: Tensor, scale: Tensor, right: Tensor, down: Tensor) -> Tensor:
    """Rotates, zooms, shifts and resizes each image in one sampling."""
    if images.shape[-1] > size:
        images = resize(images, size)
    centres = (torch.arange(size, device=images.device) * 2 + 1) / size - 1
    x, y = centres[None, None, :], centres[None, :, None]
    cos, sin, right, down = (
        part[:, None, None] for part in (scale * angle.cos(), scale * angle.sin(), right, down)
    )
    # Written out: affine_grid is a matrix product, which autocast would round.
    grid = torch.stack([cos * x - sin * y + 2 * right, sin * x + cos * y + 2 * down], -1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def inside(size: int, left: Tensor, top: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """The pixels of a rectangle in each image, given in fractions of the side, as (image, 1, row, column)."""
    centres = (torch.arange(size, device=left.device) + 0.5) / size
    columns = (centres >= left[:, None]) & (centres < (left + width)[:, None])
    rows = (centres >= top[:, None]) & (centres < (top + height)[:, None])
    return rows[:, None, :, None] & columns[:, None, None, :]


def cover(images: Tensor, left: Tensor, top: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """Greys a rectangle of each image."""
    return torch.where(inside(images.shape[-1], left, top, width, height), 0.5, images)
