"""A model's config.json, and the checks which notice that it was edited."""

import re
from pathlib import Path
from typing import Any

from hla_vit.errors import UserError, some
from hla_vit.files import read_json, with_checksum

FORMAT = 2
CONFIG_FILE, WEIGHTS_FILE, CARD_FILE = "config.json", "model.safetensors", "README.md"
TRAINED_ON_FILE = "trained-on.parquet"
CHECKSUM_KEY = "record_sha256"
REMEDY = (
    "Restore the model's folder from a copy. If its run still has a checkpoint, you can instead delete the "
    "folder and run the training command again."
)

_FORMAT_1_KEYS = {
    "format": int,
    "classes": list,
    "preprocessing": dict,
    "framing": dict,
    "data_fingerprint": str,
    "model": dict,
    "layout": str,
    "weights_sha256": str,
}
_KEYS = _FORMAT_1_KEYS | {
    "origin": dict,
    "plugins": list,
    "metrics": dict,
    "unfinished": str | None,
    "trained_on_sha256": str,
    CHECKSUM_KEY: str,
}
_PREPROCESSING_KEYS = {"size": int, "grey": bool, "mean": list, "std": list}
# The model settings of format 1 with their defaults. Its card lists each one that differs.
_FORMAT_1_DEFAULTS = {
    "backbone": "ir50",
    "init": None,
    "image_size": 112,
    "local_attention": True,
    "vit": True,
    "attention_order": "spatial-first",
    "reduction": 16,
    "eca_kernel": 5,
    "width": 768,
    "depth": 8,
    "heads": 12,
    "mlp_ratio": 2.0,
    "drop_path": 0.01,
    "lambda_local": 0.4,
    "fusion_local": None,
    "flip_average": False,
}
_FORMAT_1_SETTINGS: dict[str, Any] = {name: type(value) for name, value in _FORMAT_1_DEFAULTS.items()} | {
    "weights": str,
    "weights_colour": str,
    "init": str | None,
    # An empty YAML value meant off.
    **dict.fromkeys(("local_attention", "vit", "flip_average"), bool | None),
    "fusion_local": int | float | None,
    **dict.fromkeys(("mlp_ratio", "drop_path", "lambda_local"), int | float),
}


def is_record(content: object) -> bool:
    return isinstance(content, dict) and bool({"weights_sha256", "data_fingerprint"} & content.keys())


def read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if not is_record(record):
        raise UserError(f"{path.parent} is not an hla-vit model. Give the folder that `hla-vit train` wrote.")
    if isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise UserError(f"{path.parent} was written by a newer hla-vit. Upgrade to open it.")
    if record.get("format") == 1:
        _check_format_1(path, record)
    else:
        _check_keys(path, record, _KEYS)
        if with_checksum(record, CHECKSUM_KEY)[CHECKSUM_KEY] != record[CHECKSUM_KEY]:
            raise UserError(f"{path} was edited: it does not match its checksum. {REMEDY}")
    return record


def read_card(folder: Path) -> str:
    """The model card without Markdown's escapes, or nothing if the model was shared without it."""
    card = folder / CARD_FILE
    return re.sub(r"\\(.)", r"\1", card.read_text("utf-8", "replace")) if card.is_file() else ""


def _check_keys(path: Path, values: dict[str, Any], types: dict[str, Any], prefix: str = "") -> None:
    faults = {
        "lacks": [key for key in types if key not in values],
        "has the unknown key": [key for key in values if key not in types],
        "has a value of the wrong type for": [
            key for key in types if key in values and not isinstance(values[key], types[key])
        ],
    }
    for fault, keys in faults.items():
        if keys:
            raise UserError(f"{path} was edited: it {fault} {some(prefix + key for key in keys)}. {REMEDY}")


def _check_format_1(path: Path, record: dict[str, Any]) -> None:
    """Format 1 has no checksum of its own, but its card repeats most of it."""
    _check_keys(path, record, _FORMAT_1_KEYS)
    settings = {"flip_average": False} | record["model"]  # The earliest models lack this setting.
    pixels, classes = record["preprocessing"], record["classes"]
    _check_keys(path, settings, _FORMAT_1_SETTINGS, "model.")
    _check_keys(path, pixels, _PREPROCESSING_KEYS, "preprocessing.")
    if not all(isinstance(name, str) for name in classes) or len(set(classes)) < len(classes):
        raise UserError(f"{path} was edited: its classes are not distinct names. {REMEDY}")

    card = read_card(path.parent)
    size, colour = pixels["size"], "grey" if pixels["grey"] else "RGB"
    statements = {
        "classes": (r"It sorts faces into: (.*)\. Load it with", ", ".join(classes)),
        "preprocessing": (r"It sees (\S+ \S+) crops;", f"{size}x{size} {colour}"),
        "data_fingerprint": (r", fingerprint (\w+)\.", record["data_fingerprint"]),
    }
    edited = [
        key
        for key, (pattern, value) in statements.items()
        if (stated := re.search(pattern, card)) and stated[1] != value
    ]
    if deviations := re.search(r"Differences from the paper: (.*)", card):
        listed = dict(re.findall(r"model\.(\w+) is (.*?), not ", deviations[1]))
        for name, default in _FORMAT_1_DEFAULTS.items():
            agrees = listed[name] == str(settings[name]) if name in listed else settings[name] == default
            if not agrees:
                edited.append(f"model.{name}")
    if edited:
        raise UserError(
            f"{path} or the {CARD_FILE} beside it was edited: they disagree on {some(edited)}. {REMEDY}"
        )
