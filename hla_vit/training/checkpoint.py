"""One checksummed safetensors file for each checkpoint, keyed by parameter name for DDP and ZeRO alike."""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from hla_vit.errors import UserError, first_line
from hla_vit.model.pretrained import Weights
from hla_vit.model.saved import write_tensors

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    tensors: Weights
    """`model/NAME`, `exp_avg/NAME`, `exp_avg_sq/NAME`, and `best/NAME` for the weights chosen so far."""
    record: dict[str, Any]

    def group(self, prefix: str) -> Weights:
        return {
            key.partition("/")[2]: value
            for key, value in self.tensors.items()
            if key.startswith(f"{prefix}/")
        }


def _checksum(tensors: Weights, record: str) -> str:
    crc = zlib.crc32(record.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def newest_first(folder: Path) -> list[Path]:
    steps = {path: re.fullmatch(r"step-(\d+)\.safetensors", path.name) for path in folder.glob("step-*")}
    return [path for _, path in sorted(((int(m[1]), path) for path, m in steps.items() if m), reverse=True)]


def save(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    """Older checkpoints go only once the new one is whole."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in checkpoint.tensors.items()}
    record = json.dumps({"format": FORMAT} | checkpoint.record)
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
    return Checkpoint(tensors, record)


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
