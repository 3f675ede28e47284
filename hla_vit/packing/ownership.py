"""Tells the files of a pack, even a damaged one, from a user's files of the same names."""

import json
import re
import tarfile
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from hla_vit.data.index import (
    CONTACT_SHEET_FILE,
    INDEX_FILE,
    MANIFEST_FILE,
    SHARD_FILE,
    SKIPPED_FILE,
    is_manifest,
)
from hla_vit.files import sha256_of
from hla_vit.packing.summary import SHEET_WIDTH, SKIPPED_COLUMNS

_INDEX_COLUMNS = {
    "key",
    "split",
    "label",
    "source",
    "shard",
    "offset",
    "checksum",
    "picture",
    "copy_of_train",
}


def files_of_pack(folder: Path) -> set[Path]:
    """The files in `folder` that `pack` wrote.

    A file is ours if its content says so. One that cannot be read at all is a damaged file of ours only
    if our manifest or index vouches for its name.
    """
    files = {path.name: path for path in folder.iterdir() if path.is_file() and not path.is_symlink()}
    manifest, is_our_manifest = _read_manifest(files.get(MANIFEST_FILE))
    indexed_shards, is_our_index = _read_index(files.get(INDEX_FILE))
    if not is_our_manifest and not is_our_index:
        return {path for name, path in files.items() if SHARD_FILE.fullmatch(name) and _is_our_shard(path)}
    ours = {MANIFEST_FILE: is_our_manifest is not False, INDEX_FILE: is_our_index is not False}
    listed = indexed_shards | {match[0] for match in SHARD_FILE.finditer(str(manifest.get("shards")))}
    checksums = manifest["files"] if isinstance(manifest.get("files"), dict) else {}
    for name, path in files.items():
        if SHARD_FILE.fullmatch(name):
            verdict = _is_our_shard(path)
            ours[name] = name in listed if verdict is None else verdict
        elif name in (SKIPPED_FILE, CONTACT_SHEET_FILE):
            ours[name] = sha256_of(path) == checksums[name] if name in checksums else _is_our_report(path)
    return {path for name, path in files.items() if ours.get(name)}


# Below, a verdict of None means that the file is missing or unreadable.


def _read_manifest(path: Path | None) -> tuple[dict[str, Any], bool | None]:
    try:
        content = json.loads(path.read_bytes() if path else b"")
    except ValueError:
        return {}, None
    return (content, True) if is_manifest(content) else ({}, False)


def _read_index(path: Path | None) -> tuple[set[str], bool | None]:
    if not path:
        return set(), None
    try:
        with path.open("rb") as stream:
            file = pq.ParquetFile(stream)
            if not set(file.schema_arrow.names) >= _INDEX_COLUMNS:
                return set(), False
            return set(file.read(["shard"])["shard"].unique().to_pylist()), True
    except (pa.ArrowException, OSError, ValueError):
        return set(), None


def _is_our_shard(path: Path) -> bool | None:
    """Ours start with KEY.ppm, KEY.cls and KEY.json, which have no date."""
    members: list[tarfile.TarInfo] = []
    try:
        with tarfile.open(path) as tar:
            members.extend(islice(tar, 3))
            whole = len(members) == 3
    except (tarfile.TarError, EOFError, OSError):
        whole = False
    for member, suffix in zip(members, ("p[pg]m", "cls", "json"), strict=False):
        if member.mtime or not re.fullmatch(rf"\d{{8}}\.{suffix}", member.name):
            return False
    return True if whole else None


def _is_our_report(path: Path) -> bool:
    """For format 1, which has no checksums of these two files, and for a pack that lost its manifest."""
    if path.name == SKIPPED_FILE:
        with path.open("rb") as file:
            return file.read(100).startswith(",".join(SKIPPED_COLUMNS[:4]).encode())
    try:
        with Image.open(path, formats=["PNG"]) as sheet:
            return sheet.width == SHEET_WIDTH
    except (OSError, Image.DecompressionBombError):
        return False
