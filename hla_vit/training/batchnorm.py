"""BatchNorm that stays right when a batch is spread thin."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from hla_vit.config import Config
from hla_vit.errors import UserError

ENOUGH_ALONE, ENOUGH_AT_ALL = 16, 8
"""Images in a pass for which a rank's own statistics will do, and below which none are reliable."""
_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d)


def resolve_mode(config: Config, network: nn.Module, micro_batch: int, world_size: int) -> str:
    """local, sync or frozen; none for a network without BatchNorm."""
    if not layers(network):
        return "none"
    mode = config.train.batch_norm
    if not any(map(_learns, layers(network))):
        return "frozen"
    if mode == "auto":
        if micro_batch * world_size < ENOUGH_AT_ALL and not config.model.from_scratch:
            return "frozen"
        mode = "local" if micro_batch >= ENOUGH_ALONE else "sync"
    return "local" if mode == "sync" and world_size == 1 else mode


def layers(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, _PLAIN)]


def _learns(layer: Any) -> bool:
    return layer.weight is None or layer.weight.requires_grad


def start_training(network: nn.Module, mode: str) -> None:
    """A layer that `train.freeze` names keeps its statistics too."""
    network.train()
    for layer in layers(network):
        if mode == "frozen" or not _learns(layer):
            layer.eval()


def synchronise(network: nn.Module) -> None:
    for layer in filter(_learns, layers(network)):
        if type(layer) not in _PLAIN or not (layer.affine and layer.track_running_stats and layer.momentum):
            raise UserError(
                f"This network's {type(layer).__name__} cannot be synchronised. Give each rank "
                f"{ENOUGH_ALONE} images or more, or set --train.batch_norm local or frozen."
            )
        layer.__class__ = SyncedBatchNorm


@contextmanager
def alone() -> Iterator[None]:
    """Meanwhile synchronised layers leave the other ranks out, so that a trial may fail on one rank."""
    SyncedBatchNorm.alone = True
    try:
        yield
    finally:
        SyncedBatchNorm.alone = False


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / dist.get_world_size()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _MeanOverRanks.forward(context, gradients[0])


class SyncedBatchNorm(nn.BatchNorm2d):
    """Statistics over all ranks. torch's own needs a GPU, and syncs with the host in every layer."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float
    alone = False

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return F.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        values, others = input.float(), (0, *range(2, input.ndim))
        variance, mean = (moment.double() for moment in torch.var_mean(values, others, correction=0))
        moments = torch.stack([mean, variance + mean**2])
        mean, square = moments if self.alone else _MeanOverRanks.apply(moments)
        mean, variance = mean.float(), (square - mean**2).float()
        with torch.no_grad():
            count = input[:, 0].numel() * dist.get_world_size()
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        shift, by_channel = self.bias - mean * scale, (-1, *[1] * (input.ndim - 2))
        return torch.addcmul(shift.view(by_channel), values, scale.view(by_channel)).to(input.dtype)
