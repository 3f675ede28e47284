"""Sums gradients over the ranks through flat buffers, with one collective for each."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

_ALIGNMENT = 64  # Elements. Fused kernels read aligned tensors faster.


class Bucket:
    """`stage` and `unstage` use only the device, and can be recorded. `start` and `wait` are the host's."""

    def __init__(self, parameters: Sequence[nn.Parameter], traffic: torch.dtype) -> None:
        self.parameters = parameters
        offsets = [0, *accumulate(-(-each.numel() // _ALIGNMENT) * _ALIGNMENT for each in parameters)]
        self.flat = parameters[0].new_zeros(offsets[-1])
        self.sent = self.flat.to(traffic)
        self.views = {
            each: self.flat.as_strided(each.shape, each.stride(), offset)
            for each, offset in zip(parameters, offsets, strict=False)
        }
        self._work: Any = None

    def stage(self) -> None:
        """Moves the gradients into the buffer. An unused parameter keeps none, as it would on one rank."""
        used = [each for each in self.parameters if each.grad is not None]
        if used:
            torch._foreach_copy_([self.views[each] for each in used], [each.grad for each in used])  # type: ignore[misc]
        for each in used:
            each.grad = self.views[each]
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
