"""Files that the user names by a path or by a Hugging Face id."""

import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from hla_vit.errors import UserError, first_line
from hla_vit.model_record import CONFIG_FILE, WEIGHTS_FILE, read_record
from hla_vit.text import without_secrets

FILE_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".onnx", ".tar")
_OWNERS_OF_BACKBONES = ("timm", "minchul")


def is_hub_id(name: str) -> bool:
    """`owner/name`, unless it reads as a local path: a typo there must not become a request."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or name.endswith(FILE_SUFFIXES) or os.path.exists(name):
        return False
    owner = name.partition("/")[0]
    if owner in _OWNERS_OF_BACKBONES:
        return True
    if os.path.isdir(owner):
        return any(cached(name, filename) for filename in (CONFIG_FILE, WEIGHTS_FILE))
    return owner != "runs"


def hub_hint(name: str) -> str:
    """For the error about a missing path, if a folder here hides the hub id that it may be."""
    owner, _, rest = name.partition("/")
    if os.path.isdir(owner) and re.fullmatch(r"\w[\w.-]*", rest) and not os.path.exists(name):
        return f" If you meant the hub's {name}, run this from a folder that has no {owner} in it."
    return ""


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
        with _interruptible():
            return Path(hf_hub_download(repository, filename))
    except Exception as error:  # The hub's errors share no base class with its HTTP client's.
        cause = without_secrets(f"{type(error).__name__}: {first_line(error)}").rstrip(".")
        raise UserError(
            f"Cannot download {filename} from huggingface.co/{repository} ({cause}). "
            f"Check the name and the connection. {remedy}"
        ) from error


@contextmanager
def _interruptible() -> Iterator[None]:
    """Training puts Ctrl-C off until its step ends, but a download has nothing to save."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def revision(name: str, path: Path) -> str | None:
    """The commit that a fetched file is from, which names its folder in the hub's cache."""
    return path.parent.name if is_hub_id(name) else None


def model_file(name: str, filename: str) -> Path:
    """A file of a trained model, given as a run, a model folder or a hub id."""
    if is_hub_id(name):
        return fetch(name, filename, "If you meant a local run, check its path.")
    root = Path(name).expanduser()
    has_checkpoint = (root / "config.yaml").is_file() and any(
        (root / "checkpoints").glob("step-*.safetensors")
    )
    if has_checkpoint and not (root / "result.json").exists():
        # By name, since training builds on this module.
        return import_module("hla_vit.training.so_far").model_so_far(root) / filename
    for folder in (root / "model", root):
        if (folder / CONFIG_FILE).is_file():
            return folder / filename
    for run in (root, root.parent) if root.name == "model" else (root,):
        if (run / "config.yaml").is_file():
            raise _run_without_model(run)
    raise UserError(
        f"{root} is neither a run nor a model folder. Give the --out of a finished run.{hub_hint(name)}"
    )


def _run_without_model(run: Path) -> UserError:
    command = shlex.join(["hla-vit", "train", "--config", str(run / "config.yaml"), "--out"])
    again = f"`{command} {shlex.quote(str(run))}`"
    if not (run / "result.json").exists():
        return UserError(f"The run {run} has not finished, and has saved nothing yet. Wait, or run {again}.")
    if any((run / "checkpoints").glob("*.safetensors")):
        return UserError(f"The run {run} has lost its model. Write it again from a checkpoint with {again}.")
    return UserError(
        f"The run {run} has lost its model, and has no checkpoint. Restore {run / 'model'} from a copy, or "
        f"train it anew with `{command} NEW_RUN`."
    )


def model_folder(name: str) -> Path:
    return model_file(name, CONFIG_FILE).parent


def model_record(name: str) -> dict[str, Any]:
    return read_record(model_file(name, CONFIG_FILE))


def shareable(name: str) -> str:
    """Without the local path."""
    return name if is_hub_id(name) else Path(without_secrets(name)).name
