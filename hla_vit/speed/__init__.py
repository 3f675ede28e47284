"""What makes a network fast on a given device. None of it changes a result by more than rounding."""

import torch
from torch import nn

from hla_vit.model.encoder import Encoder
from hla_vit.model.network import HlaVit
from hla_vit.speed import narrow_maps, winograd
from hla_vit.speed.class_token import ClassTokenBlock
from hla_vit.speed.prelu import VectorisedPReLU


def adapt(network: HlaVit, device: torch.device, precision: str, channels_last: bool = True) -> HlaVit:
    """Moves a network to its device, and swaps in the layers that are faster there."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for parameter in network.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=layout)
    network.to(device)
    for module in network.modules():
        if isinstance(module, Encoder):
            module.blocks[-1].__class__ = ClassTokenBlock
        if device.type != "cpu":
            continue
        if type(module) is nn.PReLU:
            module.__class__ = VectorisedPReLU
        # In bf16 and at these lengths, two plain products are three times as fast as the CPU's fused kernel.
        if precision == "bf16" and hasattr(module, "fused_attn"):
            module.fused_attn = False  # type: ignore[assignment]
    for method in (winograd, narrow_maps):
        if method.suits(device, precision):
            method.speed_up(network.backbone)
    return network
