"""Decides whether torch.compile pays, and applies it."""

import os
import shutil

import torch
from torch.utils.flop_counter import FlopCounterMode

from hla_vit import hardware
from hla_vit.config import TrainConfig
from hla_vit.errors import UserError
from hla_vit.model import winograd
from hla_vit.model.ir50 import IrBackbone
from hla_vit.model.network import HlaVit
from hla_vit.model.timm_backbone import TransformerBackbone

# Work on one rank from which compiling repays its minute or two. Counted, not timed, so that a
# resumed run decides as the first did.
_WORTHWHILE_FLOP = {"cpu": 3e14, "cuda": 3e16}
_WORTHWHILE_GPU_STEPS = 20_000


def training_flop(network: HlaVit) -> float:
    """Of one image, forward and backward."""
    size = network.config.image_size
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        HlaVit(network.config, 2, network.layout).eval().one_view(torch.empty(1, 3, size, size))
    return 3.0 * counter.get_total_flops()


def should_compile(
    train: TrainConfig, network: HlaVit, steps: int, world_size: int, device: torch.device
) -> bool:
    has_compiler = bool(shutil.which(os.environ.get("CXX", "g++")))
    if train.compile is True and not has_compiler:
        raise UserError("train.compile needs a C++ compiler. Install g++, or pass --train.compile false.")
    if train.compile != "auto":
        return train.compile
    work = training_flop(network) * steps * train.batch_size / world_size
    if device.type == "cuda":
        has_triton = torch.cuda.get_device_capability(device) >= (7, 0)
        return (
            has_compiler and has_triton and (work > _WORTHWHILE_FLOP["cuda"] or steps > _WORTHWHILE_GPU_STEPS)
        )
    # On a CPU, a compiled ResNet is slower than an eager one, however long the run.
    gains = isinstance(network.backbone, IrBackbone | TransformerBackbone)
    return has_compiler and gains and work > _WORTHWHILE_FLOP["cpu"] * torch.get_num_threads() / 2


def compile_blocks(network: HlaVit, backbone: bool, precision: str) -> None:
    """Equal blocks share their code, and gradients leave for the other ranks between blocks."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    blocks = [
        *(network.backbone.blocks() if backbone else ()),
        *(network.encoder.blocks if network.encoder else ()),
    ]
    # Compiled code takes torch's own convolutions, and would lose more by that than it gains.
    spare_winograd = winograd.suits(network.mean.device, hardware.DTYPES[precision])
    for block in blocks:
        if not (spare_winograd and winograd.is_in(block)):
            block.compile(dynamic=False)
