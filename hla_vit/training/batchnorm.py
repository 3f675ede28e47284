"""BatchNorm that stays right when a batch is spread thin."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hla_vit.config import Config
from hla_vit.errors import UserError

ENOUGH_ALONE, ENOUGH_AT_ALL = 16, 8
"""Images in a pass for which a rank's own statistics will do, and below which none are reliable."""


def resolve_mode(config: Config, micro_batch: int, world_size: int) -> str:
    mode = config.train.batch_norm
    if mode == "auto":
        if micro_batch * world_size < ENOUGH_AT_ALL and not config.model.from_scratch:
            return "frozen"
        mode = "local" if micro_batch >= ENOUGH_ALONE else "sync"
    return "local" if mode == "sync" and world_size == 1 else mode


def layers(network: nn.Module) -> list[nn.BatchNorm2d]:
    return [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]


def statistics(network: nn.Module) -> list[Tensor]:
    pairs = ((layer.running_mean, layer.running_var) for layer in layers(network))
    return [tensor for pair in pairs for tensor in pair if tensor is not None]


def start_training(network: nn.Module, mode: str) -> None:
    network.train()
    if mode == "frozen":
        for layer in layers(network):
            layer.eval()


def synchronise(network: nn.Module) -> None:
    for layer in layers(network):
        if type(layer) is not nn.BatchNorm2d:
            raise UserError(
                f"This backbone's {type(layer).__name__} cannot be synchronised. Give each rank "
                f"{ENOUGH_ALONE} images or more, or set --train.batch_norm local or frozen."
            )
        layer.__class__ = SyncedBatchNorm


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

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        values = input.float()
        variance, mean = (moment.double() for moment in torch.var_mean(values, (0, 2, 3), correction=0))
        mean, square = _MeanOverRanks.apply(torch.stack([mean, variance + mean**2]))
        mean, variance = mean.float(), (square - mean**2).float()
        with torch.no_grad():
            count = input[:, 0].numel() * dist.get_world_size()
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias - mean * scale
        return torch.addcmul(shift[:, None, None], values, scale[:, None, None]).to(input.dtype)
