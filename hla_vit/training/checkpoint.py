"""One checksummed safetensors file for each checkpoint, keyed by parameter name for DDP and ZeRO alike."""

import json
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from hla_vit.errors import UserError, first_line
from hla_vit.model.pretrained import Weights
from hla_vit.model.renaming import from_format_1
from hla_vit.model.saved import write_tensors

FORMAT = 2
_SET_ANEW = ("params", "lr", "capturable")
"""The entries of an optimizer's groups that are not stored."""


@dataclass(frozen=True)
class Checkpoint:
    tensors: Weights
    """`model/NAME`, `optimizer/NAME/KEY`, `best/NAME` for the weights chosen so far, and `ema/NAME`,
    `loss/NAME` and `augment/NAME` where those have any."""
    record: dict[str, Any]

    def group(self, prefix: str) -> Weights:
        return {
            key.partition("/")[2]: value
            for key, value in self.tensors.items()
            if key.startswith(f"{prefix}/")
        }


def pack_optimizer(
    states: Mapping[str, Mapping[str, Any]], groups: Sequence[Mapping[str, Any]]
) -> tuple[Weights, dict[str, Any]]:
    """Any optimizer's state as named tensors, and a record that holds the rest and says where they belong."""
    tensors: Weights = {}

    def packed(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[name] = value
            return {"tensor": name}
        if isinstance(value, Mapping):
            return {"dict": {key: packed(item, f"{name}/{key}") for key, item in value.items()}}
        if isinstance(value, list | tuple):
            items = [packed(item, f"{name}/{index}") for index, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        if not isinstance(value, int | float | str | None):
            raise UserError(
                f"The optimizer keeps a {type(value).__name__} in {name}, which a checkpoint cannot hold. "
                "Keep its state in tensors, numbers, text, lists and dicts."
            )
        return value

    settings = [{key: value for key, value in group.items() if key not in _SET_ANEW} for group in groups]
    return tensors, {"states": packed(states, "optimizer"), "groups": packed(settings, "optimizer_groups")}


def unpack_optimizer(checkpoint: Checkpoint) -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]:
    def unpacked(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return checkpoint.tensors[name]
            case {"dict": items}:
                return {key: unpacked(item) for key, item in items.items()}
            case {"tuple": items}:
                return tuple(map(unpacked, items))
            case list():
                return list(map(unpacked, value))
        return value

    record = checkpoint.record["optimizer"]
    return unpacked(record["states"]), unpacked(record["groups"])


def _from_format_1(tensors: Weights, record: dict[str, Any]) -> Checkpoint:
    """It held Adam's moments as `exp_avg/NAME` and `exp_avg_sq/NAME`, and its step count only implicitly."""
    renamed, guard = {}, record["guard"]
    updates = torch.tensor(float(record["step"] - guard["skipped"]))
    states: dict[str, dict[str, Any]] = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        if group in ("model", "best"):
            renamed[f"{group}/{from_format_1(name)}"] = tensor
        else:
            states.setdefault(from_format_1(name), {"step": updates})[group] = tensor
    moments, optimizer = pack_optimizer(states, [])
    guard = guard | {"sums": {"loss": guard["loss_sum"]}}
    return Checkpoint(renamed | moments, record | {"guard": guard, "optimizer": optimizer, "teacher": None})


def _checksum(tensors: Weights, record: str) -> str:
    crc = zlib.crc32(record.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def newest_first(folder: Path) -> list[Path]:
    steps = {path: re.fullmatch(r"step-(\d+)\.safetensors", path.name) for path in folder.glob("step-*")}
    return [path for _, path in sorted(((int(m[1]), path) for path, m in steps.items() if m), reverse=True)]


def copy_to_host(tensors: Weights) -> tuple[Weights, Callable[[], None]]:
    """Copies that later steps leave alone, and what to call before reading them. A GPU's host goes on."""
    copies = {
        name: tensor.detach().to("cpu", non_blocking=True, copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    if not any(tensor.is_cuda for tensor in tensors.values()):
        return copies, lambda: None
    return copies, torch.cuda.current_stream().record_event().synchronize


def save(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    """Older checkpoints go only once the new one is whole."""
    tensors, record = checkpoint.tensors, json.dumps(checkpoint.record | {"format": FORMAT})
    path = folder / f"step-{checkpoint.record['step']:08d}.safetensors"
    write_tensors(path, tensors, {"record": record, "crc32": _checksum(tensors, record)})
    for old in newest_first(folder)[keep:]:
        old.unlink()


class Damaged(UserError):
    """A checkpoint cannot be trusted."""


def load(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise Damaged(f"{path} is damaged ({first_line(error)})") from error
    if metadata.get("crc32") != _checksum(tensors, metadata.get("record", "")):
        raise Damaged(f"{path} is damaged (its checksum differs)")
    record = json.loads(metadata["record"])
    if record["format"] > FORMAT:
        raise UserError(f"{path} was written by a newer hla-vit. Upgrade to resume it.")
    return _from_format_1(tensors, record) if record["format"] == 1 else Checkpoint(tensors, record)


def choose(folder: Path) -> tuple[Path | None, list[str]]:
    """The newest whole checkpoint, and what was wrong with newer ones, which are set aside."""
    for unfinished in (*folder.glob(".*.partial"), *folder.glob(".tmp*")):  # Ours, and safetensors' own.
        unfinished.unlink()
    damaged: dict[Path, str] = {}
    for path in newest_first(folder):
        try:
            load(path)
        except Damaged as error:
            damaged[path] = str(error)
            continue
        for bad in damaged:
            bad.replace(bad.with_suffix(".damaged"))
        return path, [f"{fault}; falling back to {path.name}." for fault in damaged.values()]
    if damaged:
        raise UserError(
            f"Every checkpoint in {folder} is damaged. Restore one, or remove them to start over."
        )
    return None, []
