"""Writes that a kill or a full disk cannot leave half done, and locks that die with their owner."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hla_vit.errors import UserError, first_line


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explains a full disk or a missing permission."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or first_line(error)}. Earlier files are untouched. "
            "Free some space or choose another place, then run the same command again."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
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
    """The whole lines of a log, which a kill may have cut in mid-line."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def sole_writer(lock_file: Path, folder: Path, patience_s: float = 0) -> Iterator[None]:
    """Keeps other jobs out of `folder`. The kernel releases the lock of a job that was killed."""
    lock = FileLock(lock_file, timeout=patience_s)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another job is writing {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()
