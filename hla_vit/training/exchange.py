"""Sums gradients over the ranks through flat buffers, with one collective for each."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

_ALIGNMENT = 64  # Elements. Fused kernels read aligned tensors faster.


def gradients_of(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    """An unused parameter gets zeros, since another rank may have used it."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    return gradients


class Bucket:
    """`stage` and `unstage` use only the device, and can be recorded. `start` and `wait` are the host's."""

    def __init__(self, parameters: Sequence[nn.Parameter], traffic: torch.dtype) -> None:
        offsets = [0, *accumulate(-(-each.numel() // _ALIGNMENT) * _ALIGNMENT for each in parameters)]
        self.flat = parameters[0].new_zeros(offsets[-1])
        self.sent = self.flat.to(traffic)
        self.views = {
            each: self.flat.as_strided(each.shape, each.stride(), offset)
            for each, offset in zip(parameters, offsets, strict=False)
        }
        self._work: Any = None

    def stage(self) -> None:
        """Moves the gradients into the buffer."""
        torch._foreach_copy_(list(self.views.values()), gradients_of(self.views))
        for parameter, view in self.views.items():
            parameter.grad = view
        if self.sent is not self.flat:
            self.sent.copy_(self.flat)

    def start(self) -> None:
        self._work = dist.all_reduce(self.sent, async_op=True)

    def wait(self) -> None:
        """With NCCL only the device waits."""
        self._work.wait()
        self._work = None

    def unstage(self) -> None:
        if self.sent is not self.flat:
            self.flat.copy_(self.sent)
