"""Adam with decoupled decay, and a learning rate that is a function of the step."""

import torch
from torch import nn

from hla_vit.config import TrainConfig
from hla_vit.model.network import HlaVit

MOMENTS = ("exp_avg", "exp_avg_sq")
_EMBEDDINGS = ("encoder.position", "pos_embed", "cls_token", "reg_token")


def build_optimizer(network: HlaVit, train: TrainConfig) -> torch.optim.AdamW:
    """Each group's `share` is its part of the learning rate."""
    depths = _depths_in_backbone(network)
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        decays = parameter.ndim > 1 and not name.endswith(_EMBEDDINGS)
        key = train.weight_decay if decays else 0.0, train.layer_decay ** depths.get(parameter, 0)
        groups.setdefault(key, []).append(parameter)
    return torch.optim.AdamW(
        [
            {"params": group, "weight_decay": decay, "share": share}
            for (decay, share), group in groups.items()
        ],
        train.lr,
        fused=True,
    )


def _depths_in_backbone(network: HlaVit) -> dict[nn.Parameter, int]:
    """1 for its last block, 2 for the one before, and so on. What lies between blocks joins the earlier."""
    blocks = network.backbone.blocks()
    starts = {next(block.parameters()) for block in blocks}
    depth, depths = len(blocks) + 1, {}
    for parameter in network.backbone.parameters():
        depth -= parameter in starts
        depths[parameter] = depth
    return depths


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
