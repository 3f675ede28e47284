"""The optimizers that a config can name, and which parameters learn how fast."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hla_vit import registry
from hla_vit.config import TrainConfig
from hla_vit.errors import UserError, first_line, some
from hla_vit.model.network import HlaVit, blocks_of
from hla_vit.registry import register
from hla_vit.training.muon import Muon

for _name in "AdamW Adam SGD RAdam NAdam Adamax RMSprop Adagrad Adadelta Adafactor ASGD".split():
    register("optimizer", _name.lower())(getattr(torch.optim, _name))
register("optimizer", "muon")(Muon)


# These two are timm's, which takes a second to import.
@register("optimizer", "lamb")
def lamb(params: Any, lr: float, betas: tuple[float, float] = (0.9, 0.999)) -> Optimizer:
    from timm.optim import Lamb

    return Lamb(params, lr, betas=betas)


@register("optimizer", "lion")
def lion(params: Any, lr: float, betas: tuple[float, float] = (0.9, 0.99)) -> Optimizer:
    from timm.optim import Lion

    return Lion(params, lr, betas=betas)


def is_fused(train: TrainConfig) -> bool:
    """Fused Adam and Muon clip, unscale and skip on the device. Any other needs the host to decide."""
    return registry.find("optimizer", train.optimizer) in (torch.optim.AdamW, torch.optim.Adam, Muon)


def build_optimizer(groups: Iterable[Mapping[str, Any]], train: TrainConfig, precision: str) -> Optimizer:
    supplied: dict[str, Any] = {"params": list(groups), "precision": precision}
    supplied |= {"lr": train.lr, "weight_decay": train.weight_decay}
    if is_fused(train):
        supplied["fused"] = True
    try:
        optimizer = registry.build("optimizer", train.optimizer, train.arguments_of("optimizer"), **supplied)
    except ValueError as error:
        raise UserError(
            f"The optimizer '{train.optimizer}' refuses its settings: {first_line(error)}. "
            "Change its arguments, --train.optimizer.NAME."
        ) from error
    return optimizer


def parameter_groups(
    network: HlaVit, learning: Mapping[str, nn.Parameter], train: TrainConfig
) -> list[dict[str, Any]]:
    """Each group's `lr_scale` is the factor on the learning rate."""
    depths = _depths_in_backbone(network)
    exempt = {
        f"{prefix}.{name}"
        for prefix, module in network.named_modules()
        for name in getattr(module, "no_weight_decay", set)()
    }
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in learning.items():
        decay = train.weight_decay if parameter.ndim > 1 and name not in exempt else 0.0
        groups.setdefault((decay, train.layer_decay ** depths.get(parameter, 0)), []).append(parameter)
    return [
        {"params": group, "weight_decay": decay, "lr_scale": scale}
        for (decay, scale), group in groups.items()
    ]


def _depths_in_backbone(network: HlaVit) -> dict[nn.Parameter, int]:
    """1 for its last block, 2 for the one before, and so on. What lies between blocks joins the earlier."""
    blocks = blocks_of(network.backbone) or [network.backbone]
    starts = {next(block.parameters(), None) for block in blocks} - {None}
    depth, depths = len(starts) + 1, {}
    for parameter in network.backbone.parameters():
        depth -= parameter in starts
        depths[parameter] = depth
    return depths


def freeze(network: HlaVit, patterns: Iterable[str]) -> None:
    """A pattern names a module or parameter by its whole path, or by any run of the path's parts."""
    parameters = dict(network.named_parameters())
    for pattern in patterns:
        matches = [name for name in parameters if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matches:
            modules = dict.fromkeys(".".join(name.split(".")[:3]) for name in parameters)
            raise UserError(f"train.freeze: the network has no '{pattern}'. It has {some(modules, 40)}.")
        for name in matches:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("train.freeze leaves nothing to train. Freeze less.")
