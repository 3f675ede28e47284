"""3x3 convolutions with about a quarter of the multiplications (Lavin and Gray, 2016).

Without AVX-512, torch's own run at the CPU's peak, so doing less arithmetic is the one way to gain.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hla_vit.speed.convolutions import plain_3x3_layers

# Small and near each other's reciprocals, which keeps the relative error near 3e-6.
_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
_TILE_LENGTHS = (4, 5, 6)
# Below this, transforming the kernel costs more than it saves.
_ENOUGH_POSITIONS = 1024
# Keeps the transformed maps small enough for the allocator to reuse their memory.
_VALUES_AT_ONCE = 2**21
_AVX2_ONLY = torch.backends.cpu.get_cpu_capability() == "AVX2"


class _Transforms(NamedTuple):
    """Matrices for a whole axis, so that they also pad it, cut it into tiles and join those again."""

    features: Tensor
    kernel: Tensor
    output: Tensor


def _evaluation(points: int, terms: int) -> Tensor:
    """From a polynomial's coefficients to its values. The last point is infinity."""
    finite = torch.vander(torch.tensor(_POINTS[: points - 1], dtype=torch.float64), terms, increasing=True)
    return torch.cat([finite, torch.eye(terms)[-1:]])


@functools.cache
@torch.inference_mode(False)  # Training could not use what a prediction had cached.
def _transforms(length: int) -> _Transforms:
    tile = min(_TILE_LENGTHS, key=lambda tile: math.ceil(length / tile) * (tile + 2))
    tiles, points = math.ceil(length / tile), tile + 2
    windows = torch.eye(tiles * tile + 2).double()[1 : length + 1].unfold(1, points, tile)
    features = (windows @ _evaluation(points, points).inverse()).flatten(1).T
    output = torch.kron(torch.eye(tiles), _evaluation(points, tile)).T[:length]
    matrices = features, _evaluation(points, 3), output
    return _Transforms(*(matrix.float().contiguous() for matrix in matrices))


def _apply(matrix: Tensor, stack: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)


def _convolve_part(features: Tensor, weights: Tensor, transforms: _Transforms) -> Tensor:
    """Each stage takes over the name of the one before, which frees it."""
    (images, size, _, inputs), outputs = features.shape, weights.shape[-1]
    points = len(transforms.kernel)
    tiles = len(transforms.features) // points
    values = _apply(transforms.features, features.reshape(images, size, -1))
    values = _apply(transforms.features, values.view(-1, size, inputs))
    values = values.view(-1, points, tiles, points, inputs).permute(1, 3, 0, 2, 4)  # By point, then tile.
    values = values.reshape(points**2, -1, inputs)
    values = (values @ weights).view(points, points, -1, tiles, outputs).permute(2, 0, 3, 1, 4)
    values = values.reshape(-1, tiles * points, outputs)
    values = _apply(transforms.output, values)
    values = _apply(transforms.output, values.view(images, tiles * points, -1))
    return values.view(images, size, size, outputs)


def convolve(features: Tensor, kernel: Tensor) -> Tensor:
    """`conv2d(features, kernel, padding=1)` for square maps, channels-last."""
    transforms = _transforms(features.shape[-1])
    taps = kernel.permute(2, 3, 1, 0)
    weights = torch.kron(transforms.kernel, transforms.kernel) @ taps.reshape(9, -1)
    weights = weights.view(-1, *taps.shape[2:])
    parts = features.permute(0, 2, 3, 1).chunk(math.ceil(features.numel() / _VALUES_AT_ONCE))
    return torch.cat([_convolve_part(part, weights, transforms) for part in parts]).permute(0, 3, 1, 2)


def suits(device: torch.device, precision: str) -> bool:
    return _AVX2_ONLY and device.type == "cpu" and precision == "fp32"


def _pays(features: Tensor) -> bool:
    if torch.compiler.is_compiling() or features.dtype != torch.float32:
        return False
    images, channels, height, width = features.shape
    fits = min(_TILE_LENGTHS) <= height == width <= channels // 2
    return fits and images * height * width >= _ENOUGH_POSITIONS


class WinogradConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return convolve(input, self.weight) if _pays(input) else super().forward(input)


def speed_up(backbone: nn.Module) -> None:
    for layer in plain_3x3_layers(backbone):
        if layer.stride == (1, 1):
            layer.__class__ = WinogradConv2d
