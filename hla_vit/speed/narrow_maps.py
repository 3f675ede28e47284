"""The gradient of a 3x3 kernel as one matrix product, where the map is narrow.

With Intel's AMX, torch's own takes about three times as long there, which is a quarter of a step of `small`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hla_vit.speed.convolutions import plain_3x3_layers

_WIDEST_OUTPUT = 7


def suits(device: torch.device, precision: str) -> bool:
    return device.type == "cpu" and precision == "bf16" and torch.cpu._is_amx_tile_supported()


def _kernel_gradient(features: Tensor, gradient: Tensor, stride: int) -> Tensor:
    padded = F.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    windows = padded.unfold(1, 3, stride).unfold(2, 3, stride).movedim(3, -1)
    return torch.tensordot(gradient.permute(1, 0, 2, 3), windows, 3).permute(0, 3, 1, 2)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, kernel: Tensor, stride: int) -> Tensor:
        context.save_for_backward(features, kernel)
        context.stride = stride
        return F.conv2d(features, kernel, stride=stride, padding=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:  # type: ignore[override]
        (features, kernel), stride = context.saved_tensors, context.stride
        wanted = [context.needs_input_grad[0], False, False]
        of_features, _, _ = torch.ops.aten.convolution_backward(
            gradient, features, kernel, None, [stride] * 2, [1, 1], [1, 1], False, [0, 0], 1, wanted
        )
        return of_features, _kernel_gradient(features, gradient, stride), None


class NarrowMapConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        learns = torch.is_grad_enabled() and self.weight.requires_grad and torch.is_autocast_enabled("cpu")
        if not learns or input.shape[-1] > _WIDEST_OUTPUT * self.stride[0] or torch.compiler.is_compiling():
            return super().forward(input)
        return _Convolution.apply(input.bfloat16(), self.weight.bfloat16(), self.stride[0])


def speed_up(backbone: nn.Module) -> None:
    for layer in plain_3x3_layers(backbone):
        layer.__class__ = NarrowMapConv2d
