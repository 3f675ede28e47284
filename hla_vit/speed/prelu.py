"""PReLU for CPUs, where torch's kernels are scalar loops, several times slower than these vector passes."""

from typing import Any

import torch
from torch import Tensor, nn


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, slope: Tensor) -> Tensor:
        context.save_for_backward(features, slope)
        output = features.relu()
        return output.lerp_(features, slope)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (features, slope), (gradient,) = context.saved_tensors, gradients
        of_slope = features.clamp(max=0).mul_(gradient).sum((0, 2, 3))[:, None, None]
        return torch.ops.aten.threshold_backward(gradient, features, 0).lerp_(gradient, slope), of_slope


class VectorisedPReLU(nn.PReLU):
    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or torch.compiler.is_compiling():
            return super().forward(input)
        return _Function.apply(input, self.weight.to(input.dtype)[:, None, None])
