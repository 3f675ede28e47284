"""Opens a pack wherever it lies. A remote one is copied to the node once, in order, and checked."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
import psutil
from filelock import FileLock

from hla_vit.data.index import INDEX_FILE, MANIFEST_FILE, Pack, check_manifest, fingerprint_of, read_manifest
from hla_vit.errors import UserError, first_line
from hla_vit.files import replacing, sha256_of, write_json
from hla_vit.text import without_secrets

NETWORK_FILE_SYSTEMS = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "smb",
    "afs",
    "panfs",
    "weka",
    "fuse.",
)


def cache_folder() -> Path:
    """On the node's own disk, as a cluster's home is not; private, as faces are licensed."""
    if chosen := os.environ.get("HLA_VIT_CACHE"):
        return Path(chosen).expanduser()
    folder = Path(tempfile.gettempdir()) / f"hla-vit-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user. Set HLA_VIT_CACHE to a folder of your own.")
    return folder


def is_on_network(path: Path) -> bool:
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)
    ]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(NETWORK_FILE_SYSTEMS)


def open_pack(location: str) -> Pack:
    if "://" in location:
        return _cached(location, _remote_manifest(location))
    folder = Path(location).expanduser()
    return _cached(str(folder), read_manifest(folder)) if is_on_network(folder) else Pack(folder)


def _unreachable(location: str, name: str, error: Exception) -> UserError:
    reason = (
        "not found"
        if isinstance(error, FileNotFoundError) and not error.__cause__
        else first_line(error.__cause__ or error)
    )
    return UserError(
        f"Cannot fetch {name} from {without_secrets(location)}: {reason}. Check the address and your access, "
        "then run the same command again; files already fetched are kept."
    )


def _open(location: str, name: str) -> Any:
    filesystem, root = fsspec.url_to_fs(location)
    # A block size of 0 makes HTTP one plain request, which any server can answer.
    streaming = {"block_size": 0} if location.startswith(("http://", "https://")) else {}
    return filesystem.open(f"{root.rstrip('/')}/{name}", "rb", **streaming)


def _remote_manifest(url: str) -> dict[str, Any]:
    try:
        with _open(url, MANIFEST_FILE) as stream:
            manifest = json.loads(stream.read())
    except Exception as error:  # Each protocol's client has errors of its own.
        raise _unreachable(url, MANIFEST_FILE, error) from error
    check_manifest(manifest, without_secrets(url))
    return manifest


def _cached(location: str, manifest: dict[str, Any]) -> Pack:
    folder = cache_folder() / "packs" / fingerprint_of(manifest)
    folder.mkdir(parents=True, exist_ok=True)
    index = {"name": INDEX_FILE, "sha256": manifest["index_sha256"], "bytes": 0}
    with FileLock(folder.with_suffix(".lock")):
        lacking = [file for file in (index, *manifest["shards"]) if not _is_intact(folder, file)]
        if (needed := sum(file["bytes"] for file in lacking)) > (free := shutil.disk_usage(folder).free):
            raise UserError(
                f"The node's copy of the pack needs {needed / 1e9:.1f} GB, but {folder} has "
                f"{free / 1e9:.1f} GB free. Set HLA_VIT_CACHE to a larger local disk."
            )
        if lacking:
            print(f"Copying {needed / 1e6:,.0f} MB of the pack to {folder}", file=sys.stderr, flush=True)
        for file in lacking:
            _fetch(location, folder, file)
        write_json(folder / MANIFEST_FILE, manifest)
        return Pack(folder)


def _is_intact(folder: Path, file: dict[str, Any]) -> bool:
    """A copy is dated 1970 once checked, so only one that was written to since is hashed again."""
    path = folder / file["name"]
    if not path.is_file():
        return False
    return (file["name"] != INDEX_FILE and path.stat().st_mtime == 0) or sha256_of(path) == file["sha256"]


def _fetch(location: str, folder: Path, file: dict[str, Any]) -> None:
    with replacing(folder / file["name"]) as partial:
        with partial.open("wb") as copy:
            digest = hashlib.sha256()
            for block in _blocks(location, file["name"]):
                digest.update(block)
                copy.write(block)
        if digest.hexdigest() != file["sha256"]:
            raise _unreachable(location, file["name"], ValueError("it arrived truncated or altered"))
        os.utime(partial, (time.time(), 0))


def _blocks(location: str, name: str) -> Iterator[bytes]:
    try:
        with _open(location, name) as stream:
            yield from iter(lambda: stream.read(1 << 23), b"")
    except Exception as error:
        raise _unreachable(location, name, error) from error
