"""The rule for every command's output: it stays apart from the inputs, and replaces only our own files."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from hla_vit.errors import UserError, some

MARK = "hla-vit"
"""Starts the mark in the content of each file that we may later replace."""


def check_apart(output: Path, inputs: Iterable[str | Path]) -> None:
    """Refuses an output that is an input, lies inside one or holds one, with links followed."""
    target = Path(os.path.realpath(output.expanduser()))
    for name in inputs:
        source = Path(os.path.realpath(os.path.expanduser(name)))
        if not source.exists():
            continue
        if target == source:
            relation = "is"
        elif target.is_relative_to(source):
            relation = "lies inside"
        elif source.is_relative_to(target):
            relation = "holds"
        else:
            continue
        raise UserError(f"The output {output} {relation} the input {name}. Name an output apart from it.")


def check_ours(paths: Iterable[Path], is_ours: Callable[[Path], bool]) -> None:
    """Refuses to go on if any of `paths` exists and its content does not show that hla-vit wrote it."""
    if foreign := [path for path in paths if os.path.lexists(path) and not _shows(is_ours, path)]:
        raise UserError(
            f"hla-vit did not write {some(foreign)}, and will not replace it. Name another output."
        )


def _shows(is_ours: Callable[[Path], bool], path: Path) -> bool:
    if not (path.is_file() or path.is_dir()):  # Reading a pipe would wait for ever.
        return False
    try:
        return is_ours(path)
    except Exception:  # A parser fails in any way at all on a file of another kind.
        return False


def check_folder(folder: Path) -> None:
    """Refuses, before any work, a folder that could not be made or written to."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise UserError(f"{nearest} is not a folder, so nothing can be written in it. Name another output.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"You have no permission to write in {nearest}. Name another output.")
