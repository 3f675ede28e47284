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
from hla_vit.files import replacing, sha256_of, write_json
from hla_vit.model.network import HlaVit
from hla_vit.model.pretrained import Weights, load_exactly, read_weights

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


@dataclass(frozen=True)
class TrainedModel:
    network: HlaVit
    classes: list[str]
    pixels: PixelFormat
    framing: dict[str, Any]
    data_fingerprint: str


def write_tensors(path: Path, tensors: Weights, metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as partial:
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.


def shareable(config: ModelConfig) -> ModelConfig:
    """A model's folder is made to be shared, so it names its origins without their local paths."""
    return dataclasses.replace(
        config, weights=hub.shareable(config.weights), init=config.init and hub.shareable(config.init)
    )


def save_model(folder: Path, model: TrainedModel) -> None:
    network = model.network
    write_tensors(folder / WEIGHTS_FILE, network.state_dict())
    write_json(
        folder / CONFIG_FILE,
        {
            "format": hub.MODEL_FORMAT,
            "classes": model.classes,
            "preprocessing": dataclasses.asdict(model.pixels)
            | {"mean": network.backbone.mean, "std": network.backbone.std},
            "framing": model.framing,
            "data_fingerprint": model.data_fingerprint,
            "model": dataclasses.asdict(shareable(network.config)),
            "layout": network.layout,
            "weights_sha256": sha256_of(folder / WEIGHTS_FILE),
        },
    )


def load_model(name: str | Path) -> TrainedModel:
    """From a run, a model folder or a hub id; in eval mode, on the CPU."""
    record, weights_file = hub.model_record(str(name)), hub.model_file(str(name), WEIGHTS_FILE)
    if not weights_file.is_file() or sha256_of(weights_file) != record["weights_sha256"]:
        raise UserError(f"{weights_file} is missing or does not match its checksum. Copy it again.")
    network = HlaVit(ModelConfig(**record["model"]), len(record["classes"]), record["layout"])
    load_exactly(network, read_weights(str(weights_file)), weights_file)
    pixels = PixelFormat(record["preprocessing"]["size"], record["preprocessing"]["grey"])
    return TrainedModel(
        network.eval(), record["classes"], pixels, record["framing"], record["data_fingerprint"]
    )


def continue_from(config: ModelConfig, classes: list[str], earlier: TrainedModel) -> HlaVit:
    """All of a trained model for new classes. The heads keep the rows of classes of the same name."""
    network = HlaVit(config, len(classes), earlier.network.layout)
    fresh, weights = network.state_dict(), earlier.network.state_dict()
    same = [name for name in classes if name in earlier.classes]
    new_rows, old_rows = ([names.index(name) for name in same] for names in (classes, earlier.classes))
    for key in weights:
        if key.startswith("heads.") and key in fresh and fresh[key].shape[1:] == weights[key].shape[1:]:
            fresh[key][new_rows] = weights[key][old_rows]
            weights[key] = fresh[key]
    if config.heads != earlier.network.config.heads:  # The one change that no shape would show.
        raise UserError(
            f"{config.init} has {earlier.network.config.heads} attention heads. Drop --model.heads."
        )
    load_exactly(network, weights, config.init)
    return network
