"""3x3 convolutions with a quarter of the multiplications (Lavin and Gray, 2016).

Without AVX-512, torch's own run at the CPU's peak, so doing less arithmetic is the one way to gain.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

# Small and near each other's reciprocals, which keeps the relative error near 3e-6.
_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
_TILE_LENGTHS = (4, 5, 6)
# Below these, transforming the maps or the kernel costs more than it saves.
_ENOUGH_CHANNELS, _ENOUGH_POSITIONS = 64, 1024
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


def convolve(features: Tensor, kernel: Tensor) -> Tensor:
    """`conv2d(features, kernel, padding=1)` for square maps, channels-last."""
    (images, inputs, size, _), outputs = features.shape, len(kernel)
    transforms = _transforms(size)
    points = len(transforms.kernel)
    tiles = len(transforms.features) // points
    rows = _apply(transforms.features, features.permute(0, 2, 3, 1).reshape(images, size, -1))
    values = _apply(transforms.features, rows.view(-1, size, inputs))
    by_point = values.view(-1, points, tiles, points, inputs).permute(1, 3, 0, 2, 4)
    weights = torch.kron(transforms.kernel, transforms.kernel) @ kernel.permute(2, 3, 1, 0).reshape(9, -1)
    products = by_point.reshape(points**2, -1, inputs) @ weights.view(-1, inputs, outputs)
    by_tile = products.view(points, points, -1, tiles, outputs).permute(2, 0, 3, 1, 4)
    rows = _apply(transforms.output, by_tile.reshape(-1, tiles * points, outputs))
    output = _apply(transforms.output, rows.view(images, tiles * points, -1))
    return output.view(images, size, size, outputs).permute(0, 3, 1, 2)


def suits(device: torch.device, dtype: torch.dtype) -> bool:
    return _AVX2_ONLY and device.type == "cpu" and dtype == torch.float32


def _pays(features: Tensor) -> bool:
    eager = not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    if not (eager and suits(features.device, features.dtype)):
        return False
    images, channels, height, width = features.shape
    fits = min(_TILE_LENGTHS) <= height == width <= channels // 2
    return fits and images * height * width >= _ENOUGH_POSITIONS


class WinogradConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not _pays(input):
            return super().forward(input)
        if input.numel() <= _VALUES_AT_ONCE:
            return convolve(input, self.weight)
        parts = input.chunk(math.ceil(input.numel() / _VALUES_AT_ONCE))
        return torch.cat([convolve(part, self.weight) for part in parts])


def speed_up(backbone: nn.Module) -> None:
    for layer in backbone.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.padding, layer.padding_mode) == ((3, 3), (1, 1), "zeros")
            and (layer.stride, layer.dilation, layer.groups, layer.bias) == ((1, 1), (1, 1), 1, None)
            and min(layer.in_channels, layer.out_channels) >= _ENOUGH_CHANNELS
        ):
            layer.__class__ = WinogradConv2d


def is_in(block: nn.Module) -> bool:
    return any(isinstance(layer, WinogradConv2d) for layer in block.modules())
