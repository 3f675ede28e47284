"""Backbone weights from other people's files: every tensor, or an error."""

import argparse
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from hla_vit import hub
from hla_vit.config import ModelConfig
from hla_vit.errors import UserError, first_line, some
from hla_vit.model.ir50 import LAYOUTS, STAGES

Weights = dict[str, Tensor]

_REMEDY = "Pass a file with --model.weights FILE, or start from scratch with --model.weights none."
_STEM = {"conv1": "stem.0", "bn1": "stem.1", "prelu": "stem.2"} | {
    f"input_layer.{index}": f"stem.{index}" for index in range(3)
}
_EMBEDDING_HEAD = ("output_layer", "bn2", "fc", "features")


class _Ignored:
    """Stands in for a class that a checkpoint names but that holds no weights."""


# AdaFace's .ckpt is Lightning's, which keys its callbacks by their classes and keeps the command line.
_HARMLESS: list[Any] = [
    (_Ignored, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"),
    argparse.Namespace,
]


def weights_file(name: str) -> Path:
    """From a path or a hub id."""
    if hub.is_hub_id(name):
        return hub.fetch(name, "model.safetensors", _REMEDY)
    path = Path(name).expanduser()
    if (path / "model.safetensors").is_file():  # A downloaded repository.
        return path / "model.safetensors"
    if not path.is_file():
        raise UserError(f"model.weights: {name} is not a file. {_REMEDY}{hub.hub_hint(name)}")
    return path


def read_weights(name: str) -> Weights:
    """The tensors of a file or a hub id, under the names that the file gives them."""
    path = weights_file(name)
    try:
        if path.suffix == ".safetensors":
            content: Any = load_file(path)
        else:
            with torch.serialization.safe_globals(_HARMLESS):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle fails in any way at all.
        raise UserError(
            f"{path} is damaged, or holds more than tensors and could run code ({first_line(error)[:60]}). "
            "Download it again, or save its state dict alone as .safetensors."
        ) from error
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no named tensors. {_REMEDY}")
    return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}


def translate_ir(weights: Weights, config: ModelConfig) -> tuple[str, Weights]:
    """The layout of an IR checkpoint, and its first three stages under our names, taking RGB."""
    stems = [key for key in weights if re.search(r"(^|\.)(input_layer\.0|conv1)\.weight$", key)]
    if not stems:
        raise UserError(f"{config.weights} is not an IR50 checkpoint (it has {some(weights)}). {_REMEDY}")
    stem = min(stems, key=len)
    prefix = re.sub(r"(input_layer\.0|conv1)\.weight$", "", stem)
    inner = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    if "conv1.weight" in inner:
        layout = "insightface"
    else:
        layout = "adaface" if any(key.endswith("res_layer.2.running_var") for key in inner) else "evolve"
    counts = [count for _, count in STAGES[config.backbone]]
    renamed = {new: value for key, value in inner.items() if (new := _our_name(key, layout, counts))}
    adaface_lightning = layout == "adaface" and prefix == "model."
    if config.weights_colour == "bgr" or (config.weights_colour == "auto" and adaface_lightning):
        renamed["stem.0.weight"] = renamed["stem.0.weight"].flip(1)
    return layout, renamed


def _our_name(key: str, layout: str, counts: list[int]) -> str | None:
    """None for what is discarded by design. Unknown keys stay as they are, to be refused."""
    module, _, tensor = key.rpartition(".")
    if module in _STEM:
        return f"{_STEM[module]}.{tensor}"
    if key.split(".")[0] in _EMBEDDING_HEAD:
        return None
    if not (match := re.fullmatch(r"(?:layer|body)([1-4]?)\.(\d+)\.(.+)", module)):
        return key
    stage, position, part = int(match[1] or 0), int(match[2]), match[3]
    unit = sum(counts[: stage - 1]) + position if stage else position
    # A deeper network has further units, which must not pass for the three of stage 4.
    if stage == 4 or (not stage and 0 <= unit - sum(counts) < 3):
        return None
    if stage and position >= counts[stage - 1]:
        return key
    parts = ["bn1", "conv1", "bn2", "prelu", "conv2", "bn3"]
    if not LAYOUTS[layout].middle_norm:
        parts.remove("bn2")
    part = {f"res_layer.{index}": name for index, name in enumerate(parts)}.get(part, part)
    return f"units.{unit}.{part.replace('shortcut_layer', 'downsample')}.{tensor}"


def load_exactly(module: nn.Module, weights: Weights, origin: object, flush_denormals: bool = True) -> None:
    """Fills every tensor of `module` and leaves none of `weights` over."""
    wanted = module.state_dict()
    # BatchNorm's step counters are unused, and older files lack them.
    weights = {key: value for key, value in wanted.items() if key.endswith("num_batches_tracked")} | weights
    shared = [key for key in wanted if key in weights]
    faults = {
        "missing": [key for key in wanted if key not in weights],
        "unexpected": [key for key in weights if key not in wanted],
        "of another shape": [key for key in shared if weights[key].shape != wanted[key].shape],
        "not finite": [
            key for key in shared if not weights[key].isfinite().all() and wanted[key].isfinite().all()
        ],
    }
    if found := [f"{len(keys)} tensors {fault} ({some(keys)})" for fault, keys in faults.items() if keys]:
        raise UserError(
            f"{origin} does not fit this network: {'; '.join(found)}. "
            "Check that the file is whole and that the model.* settings describe its network."
        )
    if flush_denormals:
        weights = {key: _flush_denormals(value) for key, value in weights.items()}
    module.load_state_dict(weights)


def _flush_denormals(tensor: Tensor) -> Tensor:
    """Denormal weights slow a CPU several times over and change no result."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.masked_fill(tensor.abs() < torch.finfo(torch.float32).tiny, 0)
