"""Files that the user names by a path or by a Hugging Face id."""

import re
import sys
from pathlib import Path
from typing import Any

from hla_vit.errors import UserError
from hla_vit.files import read_json

MODEL_FORMAT = 1
FILE_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".onnx", ".tar")


def is_hub_id(name: str) -> bool:
    """`owner/name`, unless it reads as a local path: a typo there must not become a request."""
    looks_local = (
        name.endswith(FILE_SUFFIXES)
        or Path(name).exists()
        or Path(name).parent.is_dir()
        or name.startswith("runs/")
    )
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not looks_local


def cached(repository: str, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    return Path(path) if isinstance(path := try_to_load_from_cache(repository, filename), str) else None


def fetch(repository: str, filename: str, remedy: str) -> Path:
    """The hub's file, from the local cache if it is there. A download is announced."""
    from huggingface_hub import hf_hub_download

    if path := cached(repository, filename):
        return path
    print(f"Downloading {filename} from huggingface.co/{repository}", file=sys.stderr, flush=True)
    try:
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # The hub's errors share no base class with its HTTP client's.
        raise UserError(
            f"Cannot download {filename} from huggingface.co/{repository} ({type(error).__name__}). "
            f"Check the name and the connection. {remedy}"
        ) from error


def model_file(name: str, filename: str) -> Path:
    """A file of a trained model, given as a run, a model folder or a hub id."""
    if is_hub_id(name):
        return fetch(name, filename, "If you meant a local run, check its path.")
    root = Path(name).expanduser()
    for folder in (root / "model", root):
        if (folder / "config.json").is_file():
            return folder / filename
    if (root / "config.yaml").is_file():
        raise UserError(f"The run {root} has not finished. Run its training command again to finish it.")
    raise UserError(f"{root} is neither a run nor a model folder. Give the --out of a finished run.")


def model_record(name: str) -> dict[str, Any]:
    record = read_json(model_file(name, "config.json"))
    if not isinstance(record, dict) or "weights_sha256" not in record:
        raise UserError(f"{name} is not an hla-vit model. Give the folder that `hla-vit train` wrote.")
    if record["format"] > MODEL_FORMAT:
        raise UserError(f"{name} was written by a newer hla-vit. Upgrade to open it.")
    return record


def shareable(name: str) -> str:
    """Without the local path."""
    return name if is_hub_id(name) else Path(name).name
