"""Opens a pack wherever it lies. A remote one is copied to the node once, in order, and checked."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from hla_vit.config import Config
from hla_vit.data import remote
from hla_vit.data.index import INDEX_FILE, MANIFEST_FILE, Pack, check_manifest, fingerprint_of, read_manifest
from hla_vit.data.views import Fold, Joined
from hla_vit.errors import UserError
from hla_vit.files import replacing, sha256_of, taking_turns, write_json, write_text
from hla_vit.text import split_url, without_secrets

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


def open_data(config: Config, default: Path | None = None) -> Pack:
    """The data as a run sees them. `default` is the pack of a config that names none."""
    locations = config.locations or [str(default)]
    packs = list(map(open_pack, locations))
    if config.train.folds:
        return Fold(packs[0], config.train.fold, config.train.folds)
    if len(packs) == 1:
        return packs[0]
    names = [without_secrets(name) if "://" in name else os.path.abspath(name) for name in locations]
    names = [name.rstrip("/").rpartition("/")[2] for name in names]
    if len(set(names)) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return Joined(packs, names)


def open_pack(location: str) -> Pack:
    if "://" in location:
        return _open_remote(remote.with_secrets(location))
    folder = Path(location).expanduser()
    if is_on_network(folder):
        return _cached(f"file://{folder.absolute()}", read_manifest(folder))
    return Pack(folder)


def _open_remote(url: str) -> Pack:
    """Asks the server which pack it holds now. If it is down, the copy made from it last time serves."""
    public, (scheme, _, rest) = without_secrets(url), url.partition("://")
    # A query may choose the pack, so it is part of the key, but only through a hash.
    key = hashlib.sha256(os.fsencode(public + split_url(scheme, rest).query)).hexdigest()[:32]
    note = cache_folder() / "urls" / key
    copy = cache_folder() / "packs" / note.read_text() if note.is_file() else None
    if copy and not (copy / MANIFEST_FILE).is_file():
        copy = None
    retry_waits_s = remote.RETRY_WAITS_S[:2] if copy else None
    try:
        content = b"".join(remote.read_blocks(remote.file_in(url, MANIFEST_FILE), retry_waits_s))
    except remote.Unreachable:
        if not copy:
            raise
        print(f"{public} does not answer, so its copy in {copy} is used.", file=sys.stderr, flush=True)
        return _cached(url, read_manifest(copy))
    try:
        manifest = json.loads(content)
    except ValueError:
        raise UserError(
            f"{public} answers with something other than a pack's {MANIFEST_FILE}, perhaps a login page. "
            "Give the URL of the folder that `hla-vit pack` wrote."
        ) from None
    check_manifest(manifest, public)
    pack = _cached(url, manifest)
    write_text(note, pack.folder.name)
    return pack


def _cached(location: str, manifest: dict[str, Any]) -> Pack:
    folder = cache_folder() / "packs" / fingerprint_of(manifest)
    index = {"name": INDEX_FILE, "sha256": manifest["index_sha256"], "bytes": 0}
    with taking_turns(folder.with_suffix(".lock")):
        folder.mkdir(exist_ok=True)
        for unfinished in folder.glob(".*.partial"):  # Left by a job that was killed.
            unfinished.unlink()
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
    url = remote.file_in(location, file["name"])
    with replacing(folder / file["name"]) as partial:
        with partial.open("wb") as copy:
            digest = hashlib.sha256()
            for block in remote.read_blocks(url):
                digest.update(block)
                copy.write(block)
        if digest.hexdigest() != file["sha256"]:
            raise UserError(
                f"{without_secrets(url)} arrived truncated or altered. Run the same command again; the files "
                "already fetched are kept. If it happens again, upload or copy that file anew."
            )
        os.utime(partial, (time.time(), 0))
