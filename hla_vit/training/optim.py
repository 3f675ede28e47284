"""Adam with decoupled decay, and a learning rate that is a function of the step."""

import torch
from torch import nn

from hla_vit.config import TrainConfig

MOMENTS = ("exp_avg", "exp_avg_sq")


def build_optimizer(network: nn.Module, train: TrainConfig) -> torch.optim.AdamW:
    decayed: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in network.named_parameters():
        (decayed if parameter.ndim > 1 and name != "encoder.position" else others).append(parameter)
    groups = [
        {"params": decayed, "weight_decay": train.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, train.lr, fused=True)


def create_state(optimizer: torch.optim.Optimizer, updates: int) -> None:
    """Adam makes its state at the first update; a checkpoint needs it before that."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in MOMENTS} | {
                "step": torch.tensor(float(updates), device=parameter.device)
            }


def learning_rate(train: TrainConfig, step: int, total_steps: int, steps_per_epoch: int) -> float:
    """For a step counted from 0."""
    warmup = warmup_steps(train, total_steps)
    if step < warmup:
        return train.lr * (step + 1) / warmup
    if train.schedule == "linear":
        return train.lr * (total_steps - step) / (total_steps - warmup)
    return train.lr * train.lr_decay ** (step // steps_per_epoch)


def warmup_steps(train: TrainConfig, total_steps: int) -> int:
    return int(train.warmup * total_steps)
