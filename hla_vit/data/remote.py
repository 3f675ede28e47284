"""Files behind a URL."""

import posixpath
from pathlib import Path

import fsspec

from hla_vit.errors import UserError, first_line


def download(url: str, scratch: Path) -> Path:
    target = scratch / "download" / (posixpath.basename(url.partition("?")[0].rstrip("/")) or "source")
    target.parent.mkdir()
    try:
        filesystem, path = fsspec.url_to_fs(url)
        if filesystem.isfile(path):
            filesystem.get_file(path, str(target))
        else:
            filesystem.get(path, str(target), recursive=True)
    except Exception as error:  # Each protocol's client has errors of its own.
        raise UserError(
            f"Cannot fetch {url}: {first_line(error)}. Check the address and your access."
        ) from error
    return target
