"""Files that the user names by a path or by a Hugging Face id."""

import re
import sys
from pathlib import Path

from hla_vit.errors import UserError, first_line

FILE_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".onnx", ".tar")


def is_hub_id(name: str) -> bool:
    """`owner/name`, unless it reads as a local path: a typo there must not become a request."""
    looks_local = name.endswith(FILE_SUFFIXES) or Path(name).exists() or Path(name).parent.is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not looks_local


def fetch(repository: str, filename: str, remedy: str) -> Path:
    """The hub's file, from the local cache if it is there. A download is announced."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, filename), str):
        return Path(cached)
    print(f"Downloading {filename} from huggingface.co/{repository}", file=sys.stderr, flush=True)
    try:
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # The hub's errors share no base class with its HTTP client's.
        raise UserError(
            f"Cannot download {filename} from huggingface.co/{repository} ({first_line(error)}). {remedy}"
        ) from error
