"""A trained model on disk: its weights, with the class names and preprocessing that they need."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from hla_vit import hub
from hla_vit.config import ModelConfig, PixelFormat
from hla_vit.errors import UserError
from hla_vit.files import read_json, replacing, sha256_of, write_json
from hla_vit.model.network import HlaVit
from hla_vit.model.pretrained import Weights, load_exactly, read_weights

FORMAT = 1
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


@dataclass(frozen=True)
class TrainedModel:
    network: HlaVit
    classes: list[str]
    pixels: PixelFormat
    framing: dict[str, Any]


def write_tensors(path: Path, tensors: Weights, metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as partial:
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.


def save_model(folder: Path, model: TrainedModel) -> None:
    network = model.network
    write_tensors(folder / WEIGHTS_FILE, network.state_dict())
    # A folder is made to be shared, so it names the backbone's file without its local path.
    origin = network.config.weights
    shareable = dataclasses.replace(
        network.config, weights=origin if hub.is_hub_id(origin) else Path(origin).name
    )
    write_json(
        folder / CONFIG_FILE,
        {
            "format": FORMAT,
            "classes": model.classes,
            "preprocessing": dataclasses.asdict(model.pixels)
            | {"mean": network.backbone.mean, "std": network.backbone.std},
            "framing": model.framing,
            "model": dataclasses.asdict(shareable),
            "layout": network.layout,
            "weights_sha256": sha256_of(folder / WEIGHTS_FILE),
        },
    )


def load_model(name: str | Path) -> TrainedModel:
    """From a run, a model folder or a hub id; in eval mode, on the CPU."""
    config_file, weights_file = _locate(str(name))
    record = read_json(config_file)
    if not isinstance(record, dict) or "weights_sha256" not in record:
        raise UserError(f"{name} is not an hla-vit model. Give the folder that `hla-vit train` wrote.")
    if record["format"] > FORMAT:
        raise UserError(f"{name} was written by a newer hla-vit. Upgrade to open it.")
    if not weights_file.is_file() or sha256_of(weights_file) != record["weights_sha256"]:
        raise UserError(f"{weights_file} is missing or does not match its checksum. Copy it again.")
    network = HlaVit(ModelConfig(**record["model"]), len(record["classes"]), record["layout"])
    load_exactly(network, read_weights(str(weights_file)), weights_file)
    pixels = PixelFormat(record["preprocessing"]["size"], record["preprocessing"]["grey"])
    return TrainedModel(network.eval(), record["classes"], pixels, record["framing"])


def _locate(name: str) -> tuple[Path, Path]:
    if hub.is_hub_id(name):
        remedy = "Check the id, or give the path of a run."
        return hub.fetch(name, CONFIG_FILE, remedy), hub.fetch(name, WEIGHTS_FILE, remedy)
    root = Path(name).expanduser()
    for folder in (root / "model", root):
        if (folder / CONFIG_FILE).is_file():
            return folder / CONFIG_FILE, folder / WEIGHTS_FILE
    if (root / "config.yaml").is_file():
        raise UserError(f"The run {root} has not finished. Run its training command again to finish it.")
    raise UserError(f"{root} is neither a run nor a model folder. Give the --out of a finished run.")
