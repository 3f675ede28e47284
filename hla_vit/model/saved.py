"""A trained model on disk: its weights, with the class names and preprocessing that they need."""

import dataclasses
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hla_vit import hub, model_record, registry
from hla_vit.config import ModelConfig, PixelFormat
from hla_vit.errors import UserError, some
from hla_vit.files import read_json, replacing, sha256_of, with_checksum, write_json
from hla_vit.model.ir50 import LAYOUTS
from hla_vit.model.network import HlaVit
from hla_vit.model.positions import resampled
from hla_vit.model.pretrained import Weights, load_exactly, read_weights
from hla_vit.model.renaming import from_format_1
from hla_vit.model.trained_on import (
    TrainedOn,
    TrainingSet,
    is_trained_on_file,
    read_trained_on,
    write_trained_on,
)
from hla_vit.model_record import CARD_FILE, CONFIG_FILE, REMEDY, TRAINED_ON_FILE, WEIGHTS_FILE
from hla_vit.outputs import MARK, check_ours

_WEIGHTS_METADATA = {"generator": MARK}
CARD_HEADER = """---
library_name: hla-vit
pipeline_tag: image-classification
license: other
tags: [facial-expression-recognition]
---

"""


@dataclass(frozen=True)
class TrainedModel:
    network: HlaVit
    classes: list[str]
    pixels: PixelFormat
    framing: dict[str, Any]
    data_fingerprint: str
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    origin: dict[str, Any] = field(default_factory=dict)
    """The `name`, hub `revision` and `sha256` of the weights that training started from, if any."""
    plugins: Sequence[dict[str, str]] = ()
    """The name and hash of each plug-in that had a part in its training."""
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The further metrics that its run chose, with their arguments."""
    unfinished: str | None = None
    """Says so, if these are a stopped or running run's best weights so far."""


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


def _preprocessing(network: HlaVit, pixels: PixelFormat) -> dict[str, Any]:
    return dataclasses.asdict(pixels) | {"mean": [*network.backbone.mean], "std": [*network.backbone.std]}


def save_model(folder: Path, model: TrainedModel) -> None:
    network = model.network
    write_tensors(folder / WEIGHTS_FILE, network.state_dict(), _WEIGHTS_METADATA)
    write_trained_on(folder / TRAINED_ON_FILE, model.trained_on, model.origin)
    record = {
        "format": model_record.FORMAT,
        "classes": model.classes,
        "preprocessing": _preprocessing(network, model.pixels),
        "framing": model.framing,
        "data_fingerprint": model.data_fingerprint,
        "model": dataclasses.asdict(shareable(network.config)),
        "layout": network.layout,
        "origin": model.origin,
        "plugins": list(model.plugins),
        "metrics": model.metrics,
        "unfinished": model.unfinished,
        "weights_sha256": sha256_of(folder / WEIGHTS_FILE),
        "trained_on_sha256": sha256_of(folder / TRAINED_ON_FILE),
    }
    record = json.loads(json.dumps(record))  # The checksum is of the values as they will be read.
    write_json(folder / CONFIG_FILE, with_checksum(record, model_record.CHECKSUM_KEY))


def check_model_folder(folder: Path) -> None:
    """Refuses a folder where saving a model would replace someone else's file."""
    check_ours([folder], Path.is_dir)
    check_ours([folder / CONFIG_FILE], lambda path: model_record.is_record(read_json(path)))
    check_ours([folder / WEIGHTS_FILE], _is_our_network)
    check_ours([folder / TRAINED_ON_FILE], is_trained_on_file)
    check_ours([folder / CARD_FILE], lambda path: path.read_text("utf-8").startswith(CARD_HEADER))


def _is_our_network(path: Path) -> bool:
    with safe_open(path, "pt") as file:
        format_1_heads = {"heads.local_stream.weight", "heads.global_stream.weight"}
        return file.metadata() == _WEIGHTS_METADATA or bool(format_1_heads & set(file.keys()))


def _checked_file(name: str, filename: str, sha256: str) -> Path:
    path = hub.model_file(name, filename)
    if not path.is_file() or sha256_of(path) != sha256:
        raise UserError(f"{path} is missing or does not match its checksum. {REMEDY}")
    return path


def load_trained_on(name: str, record: dict[str, Any]) -> TrainedOn:
    if record["format"] > 1:
        return read_trained_on(_checked_file(name, TRAINED_ON_FILE, record["trained_on_sha256"]))[0]
    # Format 1 kept only its pack's fingerprint. Its card alone shows whether val was held out.
    held_out = "held-out val split" in model_record.read_card(hub.model_folder(name))
    own = TrainingSet(record["data_fingerprint"], ["train"] if held_out else ["train", "val"])
    return TrainedOn((TrainingSet(), own) if record["model"]["init"] else (own,))


def load_model(name: str | Path) -> TrainedModel:
    """From a run, a model folder or a hub id; in eval mode, on the CPU."""
    name = str(name)
    if not hub.is_hub_id(name):  # Once, since a running run may save again meanwhile.
        name = str(hub.model_folder(name).absolute())
    record = hub.model_record(name)
    weights_file = _checked_file(name, WEIGHTS_FILE, record["weights_sha256"])
    if unknown := record["model"].keys() - {each.name for each in dataclasses.fields(ModelConfig)}:
        raise UserError(f"{name} has settings from a newer hla-vit ({some(unknown)}). Upgrade to open it.")
    record_file = weights_file.with_name(CONFIG_FILE)
    if record["layout"] not in LAYOUTS:
        raise UserError(f"{record_file} was edited: its layout is unknown. {REMEDY}")
    settings: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in record["model"].items()
    }
    config, plugins = ModelConfig(**settings), record.get("plugins", [])
    registry.require(config.parts, plugins)
    network = HlaVit(config, len(record["classes"]), record["layout"])
    pixels = PixelFormat(record["preprocessing"]["size"], record["preprocessing"]["grey"])
    if record["preprocessing"] != _preprocessing(network, pixels):
        raise UserError(f"{record_file} was edited: its mean and std are not its backbone's. {REMEDY}")
    weights = read_weights(str(weights_file))
    if record["format"] == 1:
        weights = {from_format_1(key): tensor for key, tensor in weights.items()}
    load_exactly(network, weights, weights_file)
    return TrainedModel(
        network.eval(),
        record["classes"],
        pixels,
        record["framing"],
        record["data_fingerprint"],
        load_trained_on(name, record),
        record.get("origin", {}),
        plugins,
        record.get("metrics", {}),
        record.get("unfinished"),
    )


def continue_from(config: ModelConfig, classes: list[str], earlier: TrainedModel) -> HlaVit:
    """All of a trained model, for new classes or another size. Heads keep the rows of same-named classes."""
    network = HlaVit(config, len(classes), earlier.network.layout)
    fresh, weights = network.state_dict(), earlier.network.state_dict()
    if config.image_size != earlier.network.config.image_size:
        weights = resampled(weights, earlier.network.map_side, network.map_side)
    if config.has_affect != earlier.network.config.has_affect:  # Those heads start anew, or are dropped.
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith("affect_heads.")}
        weights |= {key: tensor for key, tensor in fresh.items() if key.startswith("affect_heads.")}
    same = [name for name in classes if name in earlier.classes]
    new_rows, old_rows = ([names.index(name) for name in same] for names in (classes, earlier.classes))
    for key in weights:
        in_head = re.match(r"\w+_stream\.head\b", key) and weights[key].shape[:1] == (len(earlier.classes),)
        if in_head and key in fresh and fresh[key].shape == (len(classes), *weights[key].shape[1:]):
            fresh[key][new_rows] = weights[key][old_rows]
            weights[key] = fresh[key]
    without_head = [name for name, stream in network.streams.items() if not hasattr(stream, "head")]
    if without_head and classes != earlier.classes:
        raise UserError(
            f"The stream '{without_head[0]}' cannot be fine-tuned for other classes, since it does not say "
            "which of its weights belong to a class. Call its classifier `head`."
        )
    if config.heads != earlier.network.config.heads:  # The one change that no shape would show.
        raise UserError(
            f"{config.init} has {earlier.network.config.heads} attention heads. Drop --model.heads."
        )
    load_exactly(network, weights, config.init)
    return network
