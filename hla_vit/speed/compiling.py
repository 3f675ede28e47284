"""Decides whether torch.compile pays, and applies it."""

import os
import shutil
from dataclasses import dataclass

import torch
from torch import nn

from hla_vit.errors import UserError
from hla_vit.model.ir50 import IrBackbone
from hla_vit.model.network import HlaVit, blocks_of
from hla_vit.model.timm_backbone import TransformerBackbone
from hla_vit.speed import winograd

RUNS_VARIABLE = "HLA_VIT_RUNS"
"""How a search tells a trial the number of runs that will follow each other on its device."""
# Seconds that compiling takes: the first time on a node, and in each later process, from torch's cache.
_COLD_S, _CACHED_S = 90.0, 15.0
# FLOP/s that a step sustains, for a GPU and for one CPU thread, and the share of its time that compiling
# saves. The GPU's are estimates.
_SUSTAINED = {"cuda": 2e14, "cpu": 2.5e11}
_GAIN = {"cuda": 0.3, "cpu": 0.15}
# For each parameter tensor: the host's time to launch a step's kernels, and a GPU's least time for them.
_LAUNCH_S, _SMALL_KERNELS_S = 1.1e-4, 1e-5
_GAIN_IN_LAUNCHING = 0.1


@dataclass(frozen=True)
class Workload:
    """What the user will wait for on one device. It is counted, not timed, so a resumed run decides alike."""

    passes: int
    """Forward and backward passes of one run."""
    flop: float
    """Of one pass."""
    graphed: bool
    runs: int = 1
    """Runs that follow each other on the device, such as a search's trials. They share torch's cache."""


def seconds_saved(network: HlaVit, device: torch.device, workload: Workload) -> float:
    """In one run, less its share of the time spent compiling."""
    if device.type == "cuda":
        tensors = len(list(network.parameters()))
        on_device = max(workload.flop / _SUSTAINED["cuda"], tensors * _SMALL_KERNELS_S)
        on_host = 0 if workload.graphed else tensors * _LAUNCH_S
        compiled = max(on_device * (1 - _GAIN["cuda"]), on_host * (1 - _GAIN_IN_LAUNCHING))
        saved = max(on_device, on_host) - compiled
    elif isinstance(network.backbone, IrBackbone | TransformerBackbone):
        saved = _GAIN["cpu"] * workload.flop / (_SUSTAINED["cpu"] * torch.get_num_threads())
    else:  # On a CPU, a compiled ResNet is slower than an eager one, however long the run.
        saved = 0
    return saved * workload.passes - _CACHED_S - (_COLD_S - _CACHED_S) / workload.runs


def should_compile(setting: bool | str, network: HlaVit, device: torch.device, workload: Workload) -> bool:
    has_compiler = bool(shutil.which(os.environ.get("CXX", "g++")))
    if setting is True and not has_compiler:
        raise UserError("train.compile needs a C++ compiler. Install g++, or pass --train.compile false.")
    if isinstance(setting, bool):
        return setting
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return False  # Triton needs Volta or later.
    if device.type == "cpu" and workload.graphed:
        return False  # The CPU's recorder cannot see into compiled code.
    return has_compiler and seconds_saved(network, device, workload) > 0


def compile_blocks(network: HlaVit, eager_layers: tuple[type, ...] = ()) -> dict[str, list[nn.Module]]:
    """By block, so that equal blocks share their code. Returns the compiled ones of each part."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    # Compiled code takes torch's own convolutions, and would lose more by that than it gains.
    eager_layers += (winograd.WinogradConv2d,)
    compiled: dict[str, list[nn.Module]] = {}
    for name, part in network.parts().items():
        for block in blocks_of(part):
            if not any(isinstance(layer, eager_layers) for layer in block.modules()):
                block.forward = torch.compile(block.forward, dynamic=False)  # type: ignore[method-assign]
                compiled.setdefault(name, []).append(block)
    return compiled


def undo(compiled: dict[str, list[nn.Module]]) -> None:
    for blocks in compiled.values():
        for block in blocks:
            del block.forward
    compiled.clear()
