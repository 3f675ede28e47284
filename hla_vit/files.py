"""Writes that a kill or a full disk cannot leave half done, and locks that end with their owner."""

import errno
import hashlib
import json
import math
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from hla_vit.errors import UserError, first_line

_REMEDIES = {
    errno.ENOSPC: "Free some space or choose another place",
    errno.EDQUOT: "Free some of your quota or choose another place",
    errno.EACCES: "Change the folder's permissions or choose another place",
    errno.EPERM: "Change the folder's permissions or choose another place",
    errno.EROFS: "Choose a place that is not read-only",
    errno.ENOTDIR: "Part of that path is a file, so choose another path",
    errno.EEXIST: "Part of that path is a file, so choose another path",
    errno.EISDIR: "That is a folder, so choose another name",
    errno.ENAMETOOLONG: "Choose a shorter name",
    errno.EFBIG: "Raise `ulimit -f` or choose a disk that allows larger files",
    errno.EMFILE: "Raise `ulimit -n`",
    errno.EIO: "Check the disk or its network mount",
    errno.ESTALE: "Check the disk or its network mount",
}
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explains a failed write, with the remedy that fits its cause."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or first_line(error)
        message = f"Cannot write {path}: {cause}. Earlier files are untouched."
        for code, remedy in _REMEDIES.items():
            if error.errno == code or os.strerror(code) in cause:  # Some libraries pass on only the text.
                message += f" {remedy}, then run the command again."
                break
        raise UserError(message) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` once it is whole and on disk."""
    # Random, so that it is nobody else's file; shortened, so that any legal name still fits.
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(8)}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            flush_to_disk(partial)
            partial.replace(path)
            flush_to_disk(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network mounts cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy, or make it again.") from error


def read_json_lines(path: Path) -> list[Any]:
    """The whole records of a log. A kill may cut one short, and a power cut may leave a run of NULs."""
    if not path.exists():
        return []
    records = []
    for line in re.split(rb"[\0\n]+", path.read_bytes())[:-1]:
        with suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


def exists_now(path: Path) -> bool:
    """For a file that another node makes. NFS remembers a missing name for up to a minute, but asks
    the server whenever a folder is listed."""
    try:
        return path.name in os.listdir(path.parent)
    except OSError:
        return False


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def with_checksum(record: dict[str, Any], key: str) -> dict[str, Any]:
    """`key` gets a hash of the other values, which another indentation or line ending leaves alone."""
    values = {name: value for name, value in record.items() if name != key}
    return values | {key: hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()}


@contextmanager
def sole_writer(lock_file: Path, folder: Path, patience_s: float = 0) -> Iterator[None]:
    """Keeps other jobs out of `folder`. A killed job's lock is released, and no file's content changes."""
    with ExitStack() as held:
        with writing(lock_file):
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            try:
                acquired = _hold_kernel_lock(lock_file, patience_s, held)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                acquired = _hold_lease(lock_file, patience_s, held)
        if not acquired:
            raise UserError(f"Another job is writing {folder}. Wait for it, or choose another folder.")
        yield


def taking_turns(lock_file: Path) -> AbstractContextManager[None]:
    """The same lock, for work that several ranks or jobs share: each waits for as long as it takes."""
    return sole_writer(lock_file, lock_file.parent, math.inf)


def _hold_kernel_lock(lock_file: Path, patience_s: float, held: ExitStack) -> bool:
    import fcntl  # Windows has none, and loading a model needs no lock.

    descriptor = os.open(lock_file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    held.callback(os.close, descriptor)
    deadline = time.monotonic() + patience_s
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        else:
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child may still have it open.
            return True


def _hold_lease(lock_file: Path, patience_s: float, held: ExitStack) -> bool:
    from hla_vit.lease import Lease

    lease = Lease(lock_file.with_name(f"{lock_file.name}.hla-vit-lease"))
    if not lease.acquire(patience_s):
        return False
    held.callback(lease.release)
    return True
